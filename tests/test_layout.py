import ast
from pathlib import Path

import fpharness

LAYERS = ["optim", "precision", "models", "data", "translation", "training", "experiments", "cli"]


def test_a_package_imports_only_those_below_it():
    root, upward = Path(fpharness.__file__).parent, []
    for level, package in enumerate(LAYERS):
        for path in (root / package).glob("*.py"):
            imports = (
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            )
            upward += [
                (path, name) for name in imports for above in LAYERS[level + 1 :] if f"fpharness.{above}" in name
            ]
    assert upward == []


def test_every_public_name_loads():
    assert all(getattr(fpharness, name).__name__ == name for name in fpharness.__all__)
