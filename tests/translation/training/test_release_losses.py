"""A change of structure must leave the losses as the last release computed them."""

import json
from pathlib import Path

import pytest
from runs import column, sets

RELEASED = json.loads((Path(__file__).parents[2] / "golden/release_losses.json").read_text())
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "amp": 2e-3, "bf16": 2e-2}


@pytest.mark.parametrize("mode", TOLERANCES)
@pytest.mark.parametrize("model", RELEASED["models"])
def test_25_updates_follow_the_release(cli, tiny, model, mode):
    options = sets(*RELEASED["keys"], *RELEASED["models"][model])
    cli("train", tiny, "--precision", mode, "--device", "cpu", "--no-eval", "--out", "run", *options)
    assert column("run", "loss") == pytest.approx(RELEASED["losses"][f"{model} {mode}"], rel=TOLERANCES[mode])
