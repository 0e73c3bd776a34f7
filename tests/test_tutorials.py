"""Follow each tutorial as a reader would: save its files, and run its commands in a shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
FILE = re.compile(r"this\s+as\s+`(.+?)`:\n\n```\w+\n(?s:(.*?))```")
CONSOLE = re.compile(r"```console\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def follow(page):
    """Return a pair for each command: the output that the page shows, and the real output."""
    text = (DOCS / page).read_text(encoding="utf-8")
    for name, content in FILE.findall(text):
        Path(name).write_text(content, encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    outputs = []
    for command, shown in COMMAND.findall("".join(CONSOLE.findall(text))):
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        outputs.append((shown, done.stderr + done.stdout))
    return outputs


def assert_both_say(outputs, *facts):
    for output in outputs:
        for fact in facts:
            assert re.search(fact, " ".join(output.split())), f"{fact!r} is not in:\n{output}"


def assert_figures_agree(outputs, pattern, tolerance):
    shown, real = (float(re.search(pattern, output)[1]) for output in outputs)
    assert real == pytest.approx(shown, abs=tolerance)


def test_from_a_corpus_to_a_served_model(real_data):
    shutil.copy(real_data / "tatoeba/deu-eng.zip", ".")
    _, check, train, informal, tune, formal, evaluate, export, serve = follow("tutorial-translation.md")
    assert_both_say(check, "12,101", "602 pairs")
    assert_both_say(train, "fp16", "414 updates", "scale 8,192")
    assert_figures_agree(train, r"BLEU.*: ([\d.]+)", tolerance=3)
    assert_both_say(informal, "müde", r"^(?!.*\bSie\b)")
    assert_both_say(tune, "learning rate of 0.0003", "Before training")
    assert_figures_agree(tune, r"BLEU.*cased\): ([\d.]+)", tolerance=6)
    assert_both_say(formal, "Sie müde")
    assert_both_say(evaluate, "formal is significantly better than general in BLEU")
    assert_both_say(export, "int8", "no_worse")
    assert_both_say(serve, "Können Sie .*helfen")
    assert "def translate" in Path("served/README.md").read_text(encoding="utf-8")


def test_from_a_script_to_a_verdict_and_a_converted_model():
    alone, compare, export, converted = follow("tutorial-your-model.md")
    assert_figures_agree(alone, r"Held-out loss ([\d.]+)", tolerance=0.015)
    assert_both_say(compare, "6 runs", "baseline no_worse", "95%")
    assert_both_say(export, "convert.py", "2 layers")
    assert_both_say(converted, "Float8Linear GELU Float8Linear GELU Linear")
    assert_figures_agree(converted, r"Held-out loss ([\d.]+)", tolerance=0.015)
    assert Path("runs/h100/report.html").is_file()
