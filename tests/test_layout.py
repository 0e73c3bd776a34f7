"""The structure that docs/architecture.md describes."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fpharness
from fpharness.settings import Effect
from fpharness.translation.recipe.files import FIELDS, effects_of

ROOT = Path(fpharness.__file__).parent
PACKAGES = [
    *("numerics", "kernels", "optim", "precision", "machine", "advice", "run", "compare", "deploy", "integrations"),
    *("translation", "cli"),
]
TRANSLATION = ["models", "data", "search", "recipe", "training", "export", "experiments"]
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.rglob("*.py")
    if path not in (ROOT / "__init__.py", ROOT / "__main__.py")
}


def imports_of(module):
    """Our own modules that this one imports, in any spelling, and inside functions too."""
    names = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names |= {home, *(f"{home}.{alias.name}" for alias in node.names)}
    public = {f"fpharness.{name}": f"fpharness.{home}" for name, home in fpharness._HOMES.items()}
    return {public.get(name, name) for name in names} & TREES.keys()


def level(module):
    """The modules beside the packages come before them all. Stored runs and training use each other's modules."""
    _, package, *rest = module.replace(".stored.", ".training.").split(".")
    inner = TRANSLATION.index(rest[0]) if package == "translation" and rest[0] in TRANSLATION else -1
    return PACKAGES.index(package) if (ROOT / package).is_dir() else -1, inner


def test_a_package_imports_only_those_before_it():
    assert [(module, other) for module in TREES for other in imports_of(module) if level(other) > level(module)] == []


def test_only_the_command_line_imports_translation():
    users = {module for module in TREES if any(".translation." in other for other in imports_of(module))}
    assert {module.split(".")[1] for module in users} == {"translation", "cli"}


def test_the_choice_of_columns_knows_no_file_format():
    used = {other for module in TREES if ".data.columns." in module for other in imports_of(module)}
    assert used and not {other for other in used if ".data.formats." in other}


def test_no_modules_import_each_other():
    assert set(TopologicalSorter({module: imports_of(module) for module in TREES}).static_order()) == set(TREES)


def test_every_public_name_loads():
    assert all(getattr(fpharness, name).__name__ == name for name in fpharness.__all__)


def test_models_neither_cast_nor_ask_about_autocast_nor_define_autograd_functions():
    forbidden = {
        "to",
        "type",
        "type_as",
        "float",
        "half",
        "bfloat16",
        "double",
        "dtype",
        "autograd",
        "upcast",
        "round_to",
    }
    for module, tree in TREES.items():
        if module.startswith("fpharness.translation.models."):
            names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            names |= {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
            assert not {name for name in names if name in forbidden or "autocast" in name}, module


def test_building_a_wrapper_or_a_model_changes_no_setting_of_the_process():
    script = """
import os, fpharness
from fpharness.kernels.process_settings import keep_freed_memory
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings
before = dict(os.environ)
fpharness.wrap(build_model(ModelSettings(hidden_size=8), 8), "fp16")
assert dict(os.environ) == before and not keep_freed_memory.cache_info().misses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_small_compiler_imports_nothing_else_of_ours():
    inside = "fpharness.kernels.cpu.jit."
    used = {other for module in TREES if module.startswith(inside) for other in imports_of(module)}
    assert {other for other in used if not other.startswith(inside)} == {"fpharness.torch_compat"}


def test_private_names_of_torch_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|^from torch[\w.]* import .*\b_|\._(parameters|\w+_hooks)\b", re.M)
    assert [path.name for path in ROOT.rglob("*.py") if private.search(path.read_text("utf-8"))] == ["torch_compat.py"]


def test_a_torch_that_lacks_some_of_them_still_trains_in_fp32():
    script = """
import torch, torch._dynamo
del torch._C._has_storage, torch._C._storage_Use_Count, torch.overrides._push_mode, torch._C._dynamo.eval_frame
import fpharness
model = torch.nn.Linear(2, 2)
wrapper = fpharness.wrap(model, "fp32")
assert wrapper.step(model(torch.ones(2)).sum(), torch.optim.SGD(model.parameters())).applied
fpharness.wrap(model, "bf16")
model(torch.ones(2))
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "line 9" in said and "This needs torch.overrides._push_mode" in said, said


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT.parent / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "test" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras}
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    outside, homes = (
        {name.partition(".")[0] for name in names} - {"fpharness", *sys.stdlib_module_names},
        packages_distributions(),
    )
    assert [name for name in outside if not declared & {*map(canonicalize_name, homes.get(name, [name]))}] == []


def test_every_recipe_key_says_what_it_affects():
    assert [key for key in FIELDS if not effects_of(key)] == []
    assert effects_of("precision.layers.decoder.0") == {Effect.SCORING}
    assert effects_of("model.layers") - effects_of("model.dropout") == {Effect.PAIRING}
