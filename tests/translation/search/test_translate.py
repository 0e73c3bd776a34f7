import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from runs import command, summary

from fpharness import Translator
from fpharness.translation.data.formats.files import lines_of
from fpharness.translation.search.scoring import moses_lowercase

LINES = ["The dog sees a cat.", "", "Some men\u2028can\rbuy\0 books.", "   ", "A girl " * 400, "😀", ""]


def test_one_line_out_for_each_line_in(cli, trained):
    Path("in.txt").write_bytes("\n".join([*LINES, ""]).encode())
    outcome = cli("translate", trained, "--input", "in.txt")
    translator = Translator.load(trained)
    assert outcome.out.split("\n")[:-1] == [translator.translate([line])[0] for line in LINES]
    assert [bool(line) for line in outcome.out.split("\n")[:5]] == [True, False, True, False, True]
    assert "Line 5: the source is cut" in outcome.err


def test_standard_input_in_utf16_and_an_ascii_locale(trained):
    text, environment = (
        "The king sees a door.\r\n\r\nA cow.",
        {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"},
    )
    done = subprocess.run(
        command("translate", trained), input=text.encode("utf-16"), capture_output=True, env=environment
    )
    assert done.stdout.decode().splitlines() == Translator.load(trained).translate(text.split("\r\n")), done.stderr


def test_the_output_does_not_depend_on_the_batch_size(cli, trained):
    Path("in.gz").write_bytes(gzip.compress((trained / "test.src").read_bytes()))
    for size in (1, 7):
        cli("translate", trained, "--input", "in.gz", "--output", "out.txt", "--batch-size", size)
        assert Path("out.txt").read_bytes() == (trained / "test.hyp").read_bytes()


def test_evaluate_agrees_with_the_summary_and_with_the_sacrebleu_command(cli, trained, tiny):
    scores = json.loads(cli("evaluate", trained, "--json").out)
    assert scores == summary(trained)["test"]
    files = ("--src", tiny.parent / "test.en", "--ref", tiny.parent / "test.de")
    assert json.loads(cli("evaluate", trained, "--json", *files).out) == scores
    arguments = [tiny.parent / "test.de", "-i", trained / "test.hyp", "-m", "bleu", "chrf", "-w", "8"]
    bleu, chrf = json.loads(subprocess.check_output([sys.executable, "-m", "sacrebleu", *arguments]))
    assert (scores["bleu"], scores["chrf"]) == pytest.approx((bleu["score"], chrf["score"]))
    assert scores["signatures"] == {"bleu": bleu["signature"], "chrf": chrf["signature"]}
    assert scores["bleu"] > 5


def test_bad_input_leaves_the_output_file_as_it_was(cli, trained):
    Path("in.txt").write_bytes(b"A cat.\n" * 12_000 + "Café\n".encode("cp1252"))
    Path("out.txt").write_text("earlier work")
    arguments = ("translate", trained, "--input", "in.txt", "--beam-size", 1, "--set", "search.max_length=3")
    assert "line 12001" in cli(*arguments, "--output", "out.txt", status=2).err
    assert "overwrite the input" in cli(*arguments, "--output", "in.txt", status=2).err
    assert Path("out.txt").read_text() == "earlier work"
    assert cli(*arguments, "--set", "data.encoding=cp1252").out.count("\n") == 12_001


def test_one_string_is_not_taken_for_a_list_of_characters(trained):
    with pytest.raises(TypeError, match="list of lines"):
        Translator.load(trained).translate("A cat.")


def test_the_tokenized_reference_has_the_published_length(real_data):
    references = list(lines_of(str(real_data / "multi30k/test_2016_flickr.de.gz")))
    assert sum(len(line.split()) for line in moses_lowercase(references, "de")) == 12_103
