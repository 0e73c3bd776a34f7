from pathlib import Path

import pytest
from runs import column, events, interrupt_at, sets, summary

GRU = Path(__file__).parents[3] / "docs/gru_model.py"


@pytest.mark.parametrize(
    ("mode", "arch"), [("fp8", "gnmt"), ("nvfp4", "gnmt"), ("mxfp4", "transformer"), ("int8", "transformer")]
)
def test_a_narrow_run_learns_says_what_ran_and_translates_alike_in_any_batch(cli, tiny, mode, arch):
    options = sets(f"model.arch={arch}", "train.max_updates=25", "validation.every=25", "search.max_length=8")
    said = cli("train", tiny, "--precision", mode, "--out", "run", *options).err
    assert "emulated" in said and "higher precision than asked" not in said
    assert summary("run")["validation_loss"] < 0.8 * column("run", "loss")[0]
    for name, layer in events("run", "gradients")[0]["layers"].items():
        multiplies = "norm" not in name and name != "embedding"
        assert (layer["dtype"], sorted(layer["rounding"] or ())) == (
            (mode, ["gradients", "inputs", "weights"]) if multiplies else ("float32", [])
        ), name
    again = cli("translate", "run", "--input", "run/test.src", "--batch-size", 7).out
    assert again == Path("run/test.hyp").read_text()


@pytest.mark.parametrize("mode", ["nvfp4", "fp8-delayed"])
def test_rounding_with_a_state_resumes_exactly_in_a_plan_with_accumulation(cli, tiny, monkeypatch, mode):
    options = sets("train.accumulate=2", "train.max_updates=6", "train.checkpoint_every=3")
    line = ("train", tiny, "--precision", "fp16", "--layer", f"decoder={mode}", "--no-eval", *options)
    cli(*line, "--out", "unbroken")
    interrupt_at(monkeypatch, events("unbroken", "step")[4]["attempt"])
    cli(*line, "--out", "run", status=130)
    cli(*line, "--out", "run", "--resume")
    assert summary("run")["weights_sha256"] == summary("unbroken")["weights_sha256"]


def test_the_report_shows_what_rounding_did(cli, tiny):
    cli("train", tiny, "--layer", "classifier=mxfp4", "--out", "run", "--no-eval", *sets("train.max_updates=1"))
    cli("report", "run")
    table = Path("report.html").read_text().split("What rounding did to each layer")[1].split("</table>")[0]
    error = events("run", "gradients")[0]["layers"]["classifier"]["rounding"]["weights"]["error"]
    assert 0.05 < error < 0.3 and f"<td>{error:.1%}</td>" in table and table.count('scope="row"') == 1


def test_a_layer_that_cannot_be_narrowed_is_named_once(cli, tiny):
    options = sets(f"model.arch={GRU}:GRUModel", "train.max_updates=2", "search.max_length=3")
    assert cli("train", tiny, "--precision", "mxfp8", *options).err.count("matmuls of encoder, decoder run in") == 1
