"""The user is warned if a translation may have lost text, and is not warned otherwise."""

from pathlib import Path

import pytest
from runs import sets

from fpharness import Translator
from fpharness.translation.search.sentences import count_sentences, join_sentences, split_sentences


@pytest.fixture
def sentences(trained):
    return (trained / "test.src").read_text().splitlines()


def translate(cli, run, lines, *flags):
    Path("in.txt").write_text("".join(line + "\n" for line in lines))
    return cli("translate", run, "--input", "in.txt", *flags)


def test_single_sentences_get_no_warning_and_splitting_leaves_them_alone(cli, trained, sentences, caplog):
    for flags in ((), ("--split-sentences",)):
        assert translate(cli, trained, sentences, *flags) == ((trained / "test.hyp").read_text(), "")
    Translator.load(trained).translate(sentences)
    assert caplog.messages == []


@pytest.mark.parametrize("count", [2, 4])
def test_a_paragraph_gets_a_warning_and_splitting_translates_all_of_it(cli, trained, sentences, caplog, count):
    lines, alone = [sentences[0], "", " ".join(sentences[:count])], (trained / "test.hyp").read_text().splitlines()
    warning = translate(cli, trained, lines).err
    assert warning.startswith("Line 3: ") and "--split-sentences" in warning
    Translator.load(trained).translate(lines)
    assert caplog.messages == warning.splitlines()
    whole = [alone[0], "", " ".join(alone[:count])]
    assert translate(cli, trained, lines, "--split-sentences") == ("\n".join(whole) + "\n", "")
    assert Translator.load(trained, split_sentences=True).translate(lines) == whole


def test_an_output_that_meets_the_length_limit_names_its_line_and_that_limit(cli, trained, sentences):
    lines = ["", " ".join(sentences[:3])]
    outcome = translate(cli, trained, lines, "--split-sentences", *sets("search.max_length=3"))
    assert outcome.err.startswith("Line 2: ") and "search.max_length = 3" in outcome.err


def test_the_ratio_is_named_when_it_is_the_limit(cli, trained, sentences):
    outcome = translate(cli, trained, sentences[:5], *sets("search.max_length_ratio=0.3", "search.spare_tokens=1"))
    assert "Lines 1, 2, 3 and 2 more: " in outcome.err and "search.max_length_ratio = 0.3" in outcome.err


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("Dr. Smith paid $3.50 in the U.S. at example.com.", 1),
        ("Am 3. Mai kam z. B. ein Mann mit Hut bzw. Mütze.", 1),
        ('"Why?" she asked.', 1),
        ("the dog runs . the cat sleeps .", 2),
        ("狗在睡觉。猫在吃饭！好吗？", 3),
        ("कुत्ता सोता है। बिल्ली खाती है।", 2),
    ],
)
def test_sentences_are_counted_in_any_script_and_not_at_abbreviations(line, count):
    assert count_sentences(line, None) == count


@pytest.mark.parametrize("line", ["狗在睡觉。猫在吃饭！", "Er kam am 3. Mai. Sie ging."])
def test_joining_undoes_splitting(line):
    assert len(parts := split_sentences(line, "de")) == 2 and join_sentences(parts) == line


def test_each_warning_comes_once_and_counts_the_lines_of_every_chunk(cli, trained, sentences):
    lines = [" ".join(sentences[:3]), *[""] * 299] * 4  # a chunk has 256 lines
    limits = sets("search.max_length=3", "search.max_source_length=4")
    warnings = translate(cli, trained, lines, "--batch-size", 1, *limits).err.splitlines()
    assert len(warnings) == 3 and all(line.startswith("Lines 1, 301, 601 and 1 more: ") for line in warnings)
