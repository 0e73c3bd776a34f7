import json
from pathlib import Path

import pytest
import sacrebleu
from runs import events

from fpharness.translation.search.engine import Engine


def test_each_mode_is_compared_with_the_first_on_the_same_sentences(cli, trained, tiny):
    files = ("--src", tiny.parent / "val.en", "--ref", tiny.parent / "val.de", "--checkpoint", "last", "--json")
    modes = json.loads(cli("evaluate", trained, "--precision", "fp32,fp16,bf16", *files).out)["modes"]
    fp32, fp16, bf16 = (figures["held_out_loss"] for figures in modes.values())
    assert fp32["loss"] == pytest.approx(events(trained, "validation")[-1]["nll"], abs=1e-5)
    assert [loss["verdict"] for loss in (fp32, fp16, bf16)] == ["baseline", "no_worse", "no_worse"]
    assert bf16["difference"] == pytest.approx(bf16["loss"] - fp32["loss"])
    assert 0 < fp16["high"] - fp16["low"] < bf16["high"] - bf16["low"]  # FP16 has 3 more mantissa bits
    assert modes["bf16"]["bleu"] == json.loads(cli("evaluate", trained, "--precision", "bf16", *files).out)["bleu"]


def test_a_mode_that_overflows_is_reported_and_does_not_stop_the_others(cli, trained, monkeypatch):
    real = Engine.__init__

    def with_large_logits(engine, model, *arguments):
        model.classifier.bias.data += 1e5
        real(engine, model, *arguments)

    monkeypatch.setattr(Engine, "__init__", with_large_logits)
    out = cli("evaluate", trained, "--precision", "fp32,fp16", "--beam-size", 1).out
    assert "fp16 diverged" in out and "baseline" in out


def test_all_references_count_and_a_doubtful_score_says_why(cli, trained, tiny):
    sources, first = ((tiny.parent / f"train.{side}").read_text().splitlines()[:20] for side in ("en", "de"))
    references = [first[::-1], [line.replace("Der", "Die") for line in first], first[1:] + first[:1]]
    for name, lines in zip("sabc", (sources, *references), strict=True):
        Path(name).write_text("".join(line + "\n" for line in lines))
    hypotheses = cli("translate", trained, "--input", "s").out.splitlines()
    outcome = cli("evaluate", trained, "--json", "--src=s", "--ref=a", "--ref=b", "--ref=c")
    assert json.loads(outcome.out)["bleu"] == pytest.approx(sacrebleu.corpus_bleu(hypotheses, references).score)
    assert "also training sentences" in outcome.err


@pytest.mark.parametrize("flags", ["--precision fp32,fp32", "--precision fp32,", "--loss-margin 1", "--ref a"])
def test_bad_options_get_one_error(cli, trained, flags):
    assert cli("evaluate", trained, *flags.split(), status=2).err.count("Error") == 1
