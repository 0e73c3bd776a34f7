"""The ``export`` command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from exports import readme_translate
from runs import contents, sets
from safetensors.torch import load_file

from fpharness import Translator
from fpharness.cli.main import run
from fpharness.translation.export.instructions import Instructions
from fpharness.translation.export.served import Served
from fpharness.translation.export.writers.portable import PortableModel

OLD_GNMT = Path(__file__).parents[2] / "fixtures/format-1/run"


@pytest.fixture(scope="module")
def transformer(tiny, tmp_path_factory):
    """A run in FP16, on lowercased text with a prefix, with a user's tokenizer whose special ids differ from ours."""
    folder = tmp_path_factory.mktemp("transformer")
    sentencepiece.SentencePieceTrainer.train(
        input=[tiny.with_name("train.en"), tiny.with_name("train.de")],
        model_prefix=folder / "own",
        model_type="bpe",
        vocab_size=200,
        num_threads=1,
        minloglevel=2,
    )
    keys = ("model.arch=transformer", "model.layers=1", "model.dropout=0", "train.max_updates=60", "optimizer.lr=0.01")
    keys += ("tokenizer.lowercase=true", f"tokenizer.model={folder / 'own.model'}", "data.source_prefix=The:")
    assert run(["train", str(tiny), "--out", str(folder / "run"), "--precision", "fp16", *sets(*keys)]) == 0
    return folder / "run"


@pytest.mark.parametrize("name", ["ctranslate2", "transformers", "onnx", "onnx of gnmt"])
def test_the_readmes_code_translates_as_we_do(cli, transformer, name, monkeypatch):
    source, name = OLD_GNMT if "gnmt" in name else transformer, name.split()[0]
    outcome = cli("export", source, "--format", name, "--output", "new/out")
    assert "25 of 25 held-out sentences (100.0%)" in outcome.out and outcome.err == ""
    assert "verdict is no_worse" in Path("new/out/README.md").read_text("utf-8")
    judged = json.loads(cli("evaluate", source, "--precision", "new/out", "--beam-size", 1, "--json").out)["modes"]
    # An export lacks the rows that pad our vocabulary, and so gains the little probability that they hold.
    assert -0.005 < judged["new/out"]["held_out_loss"]["difference"] < 1e-5 and judged["new/out"]["changed"] == 0
    assert Path("new/out/tokenizer.model").read_bytes() == (source / "tokenizer.model").read_bytes()
    assert len({file.stat().st_mode for file in Path("new/out").iterdir()}) == 1  # no file is owner-only
    lines = [*(source / "test.src").read_text(encoding="utf-8").splitlines(), "", " THE\tDog  sees a cat. "]
    lines.append("The dog sees a cat. " * 60 + "A bird sleeps. " * 300)
    expected = Translator.load(source, precision="fp32", beam_size=1).translate(lines)
    translate = readme_translate("new/out", monkeypatch)
    assert (translate(lines) if name == "onnx" else translate(lines, beam_size=1)) == expected
    assert len(set(expected)) > 3
    assert translate([]) == []


def test_an_export_holds_the_master_weights_and_not_their_rounding(cli, transformer):
    cli("export", transformer, "--format", "transformers", "--output", "out", "--checkpoint", "last")
    masters = load_file(max(transformer.glob("checkpoints/attempt-*/weights.safetensors")))["encoder.0.expand.weight"]
    assert torch.equal(load_file("out/model.safetensors")["model.encoder.layers.0.fc1.weight"], masters)
    assert not torch.equal(masters.half().float(), masters)


@pytest.mark.parametrize(
    "name, precision", [("ctranslate2", "int8"), ("ctranslate2", "fp16"), ("transformers", "fp16")]
)
def test_a_low_precision_export_is_smaller_and_reports_its_agreement(cli, transformer, name, precision):
    full, reduced = (
        json.loads(cli("export", transformer, "--format", name, "--output", p, "--precision", p, "--json").out)
        for p in ("fp32", precision)
    )
    assert reduced["bytes"] < full["bytes"] - 20_000 and reduced["precision"] == precision
    assert reduced["agreement"]["sentences"] == 25 and reduced["agreement"]["identical"] >= 15
    assert reduced["held_out_loss"]["loss"] != full["held_out_loss"]["loss"]
    evaluated = json.loads(cli("evaluate", transformer, "--precision", f"fp32,./{precision}", "--json").out)["modes"]
    assert evaluated[f"./{precision}"]["held_out_loss"]["loss"] == pytest.approx(reduced["held_out_loss"]["loss"])


def test_an_export_that_loses_much_is_worse_and_says_so(cli, transformer, monkeypatch):
    monkeypatch.setattr("fpharness.translation.export.writers.to_ctranslate2._LARGEST_WEIGHT", 1)
    outcome = cli("export", transformer, "--format", "ctranslate2", "--output", "out", "--precision", "int8")
    assert "verdict is worse" in outcome.out and "this export is worse" in outcome.err
    assert "does not cover an export" in cli("evaluate", transformer, "--precision", "fp32,int8,out").out


def test_evaluate_warns_of_an_export_that_holds_another_checkpoint(cli, transformer):
    cli("export", transformer, "--format", "ctranslate2", "--output", "out", "--checkpoint", "average:2")
    evaluate = "evaluate", transformer, "--precision", "fp32,out", "--beam-size", 1
    assert "out has the average of 2 checkpoints" in cli(*evaluate).err
    assert "out has" not in cli(*evaluate, "--checkpoint", "average:2").err


def test_evaluate_refuses_a_folder_that_is_not_this_runs_export_and_runs_nothing_in_it(cli, transformer):
    def refusal(folder):
        return cli("evaluate", transformer, "--precision", f"fp32,{folder}", status=2).err

    cli("export", OLD_GNMT, "--format", "onnx", "--output", "other")
    assert "different tokenizer" in refusal("other") and "not an exported model" in refusal(".")
    assert "can also be an export's folder" in refusal("missing")
    Path("other/decoder.onnx").write_text("cut")
    assert "onnx cannot load other" in refusal("other")
    Path("other/tokenizer_config.json").write_text('{"auto_map": {}}')
    assert "can run code" in refusal("other")


def test_an_int8_export_translates_alike_on_a_cpu_without_vnni(cli, transformer):
    """Such a CPU adds pairs of INT8 products in 16 bits, which weights up to 127 would overflow."""
    cli("export", transformer, "--format", "ctranslate2", "--output", "out", "--precision", "int8")
    script = """
import ctranslate2, sentencepiece
pieces = sentencepiece.SentencePieceProcessor(model_file="out/tokenizer.model").encode("the dog sees", out_type=str)
for kind in ("int8", "float32"):
    print(*ctranslate2.Translator("out", compute_type=kind).score_batch([pieces], [pieces])[0].log_probs)
"""
    older = os.environ | {"CT2_USE_MKL": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    lines = subprocess.check_output([sys.executable, "-c", script], env=older, text=True).splitlines()
    integers, floats = ([*map(float, line.split())] for line in lines)
    assert integers != floats and integers == pytest.approx(floats, abs=0.1)


@pytest.mark.parametrize(
    "model, flags, message",
    [
        ("gnmt", "--format ctranslate2", "cannot hold GNMT. Use --format onnx"),
        ("gnmt", "--format transformers", "cannot hold GNMT. Use --format onnx"),
        ("gnmt", "--format onnx --precision int8", "takes --precision fp32, not 'int8'."),
        ("transformer", "--format transformers --precision int8", "For int8, use --format ctranslate2."),
        ("transformer", "--format onnx --output taken", "taken exists"),
        ("transformer", "--format onnx --output .", ". exists"),
        ("transformer", "--format onnx --output taken/file/out", "Choose another --output."),
    ],
)
def test_a_refusal_gives_the_remedy_and_writes_nothing(cli, transformer, model, flags, message):
    Path("taken").mkdir()
    Path("taken/file").write_text("mine")
    outcome = cli("export", OLD_GNMT if model == "gnmt" else transformer, "--output", "out", *flags.split(), status=2)
    assert message in outcome.err and contents(".") == {Path("taken/file"): b"mine"} and not Path("out").exists()


def test_a_users_own_class_is_refused_before_its_code_is_asked_for(cli):
    recipe = shutil.copytree(OLD_GNMT, Path("run")) / "recipe.toml"
    recipe.write_text(recipe.read_text().replace('arch = "gnmt"', 'arch = "mine:Model"'))
    assert "No format can hold" in cli("export", "run", "--format", "onnx", "--output", "out", status=2).err


def test_a_missing_library_gets_the_command_that_installs_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in cli("export", OLD_GNMT, "--format", "onnx", "--output", "out", status=2).err


def test_an_export_that_translates_differently_is_not_kept(cli, transformer, monkeypatch):
    right = PortableModel.position_table
    monkeypatch.setattr(PortableModel, "position_table", lambda model: right(model)[::-1].copy())
    outcome = cli("export", transformer, "--format", "ctranslate2", "--output", "out", status=1)
    assert "failed its check" in outcome.err and not any(Path().iterdir())


def test_an_int8_export_that_changes_most_translations_is_kept_with_a_warning(cli, transformer, monkeypatch):
    monkeypatch.setattr(Served, "translate", lambda _, lines, observer: lines)  # a runtime that echoes each source
    outcome = cli("export", transformer, "--format", "ctranslate2", "--output", "out", "--precision", "int8")
    assert all("int8 changes 25 of 25" in text for text in (outcome.err, Path("out/README.md").read_text("utf-8")))


def test_an_interrupted_export_leaves_nothing(cli, monkeypatch):
    def interrupt(instructions, folder, beam_size):
        assert (folder / "decoder.onnx").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(Instructions, "run", interrupt)
    cli("export", OLD_GNMT, "--format", "onnx", "--output", "out", status=130)
    assert not any(Path().iterdir())
