"""Runs a script from ``workers/`` in a subprocess, so that it can use another Python or another fpharness."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fpharness.errors import RunError

ROOT = Path(__file__).parents[1]


def run_worker(
    python: Path | str, script: str, *arguments: object, tree: Path | None = None, kernels: bool = True
) -> Iterator[Any]:
    """Start the script. For each item requested, make it do one turn of work, and yield the JSON that it replies with.

    The script imports fpharness from ``tree``. With ``kernels=False``, that fpharness does not use its CPU kernels.
    """
    command = [str(python), "-P", str(ROOT / "benchmarks/workers" / script), *map(str, arguments)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    path = os.pathsep.join(filter(None, (str(tree), os.environ.get("PYTHONPATH")))) if tree else ""
    environment = os.environ | {"PYTHONPATH": path} | ({} if kernels else {"FPHARNESS_KERNELS": "torch"})
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log, env=environment, **pipes) as child:
        assert child.stdin is not None and child.stdout is not None
        while child.stdin.write("\n") and (answer := child.stdout.readline()):
            yield json.loads(answer)
        log.seek(0)
        raise RunError(f"{script} ended early:\n{log.read()[-2000:]}")
