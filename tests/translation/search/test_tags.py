"""Tags before a source, such as those that choose the target language."""

import json
from pathlib import Path

import pytest
from runs import sets

from fpharness import Translator
from fpharness.errors import InputError
from fpharness.translation.search.tags import Tags

FIRST, SECOND = "The dog sees a cat.", "Some men buy books."
SHORT = sets("train.max_updates=2", "search.max_length=6", "search.beam_size=1")


def two_corpora(*splits):
    Path("pairs.tsv").write_text(f"{FIRST}\tDer Hund sieht eine Katze.\n{SECOND}\tMänner kaufen Bücher.\n")
    Path("upper.tsv").write_text(f"{FIRST}\tDER HUND SIEHT EINE KATZE.\n{SECOND}\tMÄNNER KAUFEN BÜCHER.\n")
    files = [
        word
        for split in ("train", "val", "test")
        for name in ("pairs", "upper")
        for word in (f"--{split}", f"{name}.tsv")
    ]
    return *files, *sets(*(f'data.{split}_tags=["<de>", "<up>"]' for split in splits)), *SHORT


@pytest.fixture
def tagged(cli, tiny):
    cli("train", tiny, *two_corpora("train", "val", "test"), "--set", "model.arch=transformer", "--out", "run")
    return "run"


@pytest.mark.parametrize(
    ("tags", "good", "bad"),
    [
        (["<de>", "<fr>"], ["<fr> a", "<de>a", "<de>", ""], ["a", "<es> a", "<DE> a", "a <de>"]),
        (["", "<bt>"], ["a", "<bt> a", "<b>a</b>", '"a" b'], ["<tb> a"]),
        (["", ">>deu<<", "__pt_BR__"], ["a", "<p> a"], [">>fra<< a", "__pt_PT__ a"]),
        (["de", "to French:"], ["de a", "to French: a"], ["deer run", "to Czech: a"]),
        ([], ["<de> a", "a"], []),
    ],
)
def test_a_missing_or_unknown_tag_is_refused_with_its_line(tags, good, bad):
    for line in bad:
        with pytest.raises(InputError, match=f"Line {len(good) + 1} "):
            Tags(tags).check([*good, line])
    assert [Tags(tags).split(line)[0] for line in bad] == [""] * len(bad)
    Tags(tags).check(good)


def test_each_sentence_of_a_split_line_gets_the_lines_tag(tagged):
    translator = Translator.load(tagged, split_sentences=True)
    (whole,), (first,), (second,), blank = translator.n_best(
        [f"<up> {FIRST} {SECOND}", f"<up> {FIRST}", f"<up> {SECOND}", "<up>"], 1
    )
    assert whole.log_probability == pytest.approx(first.log_probability + second.log_probability, abs=1e-4)
    assert not blank


def test_a_pair_scores_the_same_without_a_space_after_its_tag(cli, tagged):
    Path("in.txt").write_text(f"<de> {FIRST}\n<de>{FIRST}\n")
    Path("out.txt").write_text("Der Hund.\n" * 2)
    spaced, joined = map(float, cli("score", tagged, "--src", "in.txt", "--tgt", "out.txt").out.split())
    assert joined == pytest.approx(spaced, abs=1e-5)


def test_the_final_test_scores_each_direction_as_evaluate_does(cli, tagged):
    directions = json.loads(Path("run/summary.json").read_text())["test"]["directions"]
    assert [*directions] == ["<de>", "<up>"]
    assert directions == json.loads(cli("evaluate", tagged, "--json").out)["directions"]


def test_every_way_to_translate_checks_the_tag(cli, tagged):
    for line in (FIRST, f"<fr> {FIRST}"):
        Path("in.txt").write_text(f"<de> {FIRST}\n{line}\n")
        evaluate = "evaluate run --src in.txt --ref in.txt"
        for words in (
            "translate run --input in.txt",
            "score run --src in.txt --tgt in.txt",
            evaluate,
            f"{evaluate} --precision fp32,bf16",
        ):
            said = cli(*words.split(), status=2).err
            assert "Line 2" in said and "<de>, <up>" in said
        with pytest.raises(InputError, match="<de>, <up>"):
            Translator.load(tagged).translate([line])
    cli("translate", tagged, "--input", "in.txt", *sets('search.extra_tags=["<fr>"]'))


def test_an_exports_readme_names_the_tags(cli, tagged):
    cli("export", tagged, "--format", "ctranslate2", "--output", "out")
    readme = Path("out/README.md").read_text()
    assert "`<de>`, `<up>`" in readme and "<de> " in readme.partition("print(translate(")[2].splitlines()[0]


def test_a_test_set_without_the_tags_is_refused_before_training(cli, tiny):
    assert "data.test_tags" in cli("train", tiny, *two_corpora("train", "val"), "--out", "run", status=2).err


def test_a_fine_tuned_model_keeps_the_first_runs_tags(cli, tagged):
    command = "train", "--train", "pairs.tsv", "--init-from", tagged, "--out", "next", *SHORT
    assert "data.train_tags" in cli(*command, status=2).err
    cli(*command, "--set", "data.train_tags=<de>")
    assert Translator.load("next").n_best([f"<up> {FIRST}"], 1)[0]
    with pytest.raises(InputError, match="no tag"):
        Translator.load("next").translate([FIRST])
