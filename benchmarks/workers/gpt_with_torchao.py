"""Runs ``examples/gpt.py``. In an arm named ``torchao-4bit`` or ``torchao-8bit``, torchao's AdamW replaces our Adam."""

import os
import re
import runpy
from pathlib import Path

import torch

import fpharness

if __name__ == "__main__":
    if arm := re.search(r"torchao-(\dbit)-seed", os.environ["FPHARNESS_ARM"]):
        import torchao.optim

        torch.compiler.set_stance("force_eager")
        torchao_adam = getattr(torchao.optim, f"AdamW{arm[1]}")
        vars(fpharness)["Adam"] = lambda params, decoupled_weight_decay, **options: torchao_adam(params, **options)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py"), run_name="__main__")
