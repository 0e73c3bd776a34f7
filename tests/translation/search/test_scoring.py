from pathlib import Path

import pytest
import sacrebleu
from runs import sets

from fpharness.translation.data.formats.files import lines_of
from fpharness.translation.search.score_warnings import score_warnings
from fpharness.translation.search.scoring import moses_split, score
from fpharness.translation.search.settings import ScoreSettings

HYPOTHESES = ["Der Hund schläft heute hier im Haus.", "Ein Vogel singt am frühen Morgen."]
FIRST = ["Der Hund schläft heute hier im Haus.", "Am Morgen zwitschert ein Vogel."]
SECOND = ["Heute ruht der Köter daheim.", "Ein Vogel singt am frühen Morgen."]
CHINESE, JAPANESE, THAI = "这只狗今天在这里睡觉。", "犬は今日ここで寝ています。", "วันนี้สุนัขนอนที่นี่"


def test_every_reference_counts_in_every_metric():
    settings = ScoreSettings(metrics=("bleu_moses_lc", "bleu_intl_lc"))
    one, both = score(HYPOTHESES, FIRST, settings), score(HYPOTHESES, [FIRST, SECOND], settings)
    assert one.bleu == sacrebleu.corpus_bleu(HYPOTHESES, [FIRST]).score
    assert one == score(HYPOTHESES, [FIRST], settings)
    for name, signature in both.signatures.items():
        assert one.of(name) < 90 and both.of(name) == pytest.approx(100) and "nrefs:2" in signature


def test_a_short_list_of_references_is_refused():
    with pytest.raises(ValueError, match="one line for each"):
        score(HYPOTHESES, [FIRST, SECOND[:1]], ScoreSettings())


@pytest.mark.parametrize(
    ("reference", "tokenize", "expected"),
    [
        (CHINESE, "13a", "score.tokenize=zh"),
        (CHINESE, "intl", "score.tokenize=zh"),
        (CHINESE, "none", "score.tokenize=zh"),
        ("请在 Windows Update 里安装 PowerShell。", "13a", "score.tokenize=zh"),
        (JAPANESE, "13a", "score.tokenize=char"),
        (JAPANESE, "zh", "score.tokenize=char"),
        (THAI, "13a", "score.tokenize=char"),
        ("ឆ្កែដេកនៅទីនេះ", "zh", "score.tokenize=char"),
        ("Der Hund schläft .", "13a", "references look tokenized"),
        ("ja , er schläft", "intl", "references look tokenized"),
        ("Der Hund schl@@ äft .", "none", "subwords"),
        ("▁Der ▁Hund ▁schl äft .", "13a", "subwords"),
    ],
)
def test_a_score_that_cannot_be_trusted_gets_one_warning(reference, tokenize, expected):
    for references in ([reference] * 2, [FIRST, [reference] * 2]):
        [warning] = score_warnings(HYPOTHESES, references, ScoreSettings(tokenize=tokenize))
        assert expected in warning


def test_tokenized_translations_are_noticed_too():
    [warning] = score_warnings([line.replace(".", " .") for line in HYPOTHESES], FIRST, ScoreSettings())
    assert "translations look tokenized" in warning


@pytest.mark.parametrize(
    ("line", "tokenize"),
    [
        (CHINESE, "zh"),
        (JAPANESE, "char"),
        ("这 只 狗 今天 在 这里 睡觉 。", "none"),
        ("Der Hund schläft .", "none"),
        ("« Où est le chien ? » Il dort : ici !", "13a"),
        ("Well . . . he paid .5 cents ... or so.", "13a"),
        ("개는 오늘 여기서 잔다.", "13a"),
        ("The city of Beijing (北京) is the capital of the country.", "13a"),
        ("", "13a"),
    ],
)
def test_ordinary_text_gets_no_warning(line, tokenize):
    assert score_warnings([line], [line], ScoreSettings(tokenize=tokenize)) == []


def test_a_real_test_set_gets_no_warning_unless_much_of_it_was_trained_on(real_data):
    lines = list(lines_of(str(real_data / "multi30k/test_2016_flickr.de.gz")))
    assert score_warnings(lines, lines, ScoreSettings(), overlap=3) == []
    assert "50 of the 1,000" in score_warnings(lines, lines, ScoreSettings(), overlap=50)[0]


def test_train_warns_beside_its_score_and_at_the_start_if_bleu_chooses_the_weights(cli, tiny):
    lines = (f"Dog {i} sleeps.\t第{number}，{CHINESE}\n" for i, number in enumerate("一二三四五六七八九"))
    Path("zh.tsv").write_text("".join(lines), encoding="utf-8")
    quick, files = sets("train.max_updates=1", "validation.metric=bleu"), ("--train", "zh.tsv", "--test", "zh.tsv")
    told = cli("train", tiny, *files, "--val", "zh.tsv", "--out", "zh", *quick).err
    assert all("score.tokenize=zh" in part for part in told.split("The run folder is"))
    assert "Warning: 9 of the 9 scored sentences" in told


def test_an_ordinary_run_gets_no_warning(cli, trained):
    assert "Warning" not in cli("train", "--resume", "--out", trained).err


def test_split_bleu_is_cased_and_credits_the_parts_of_a_compound():
    assert moses_split(["Die US-Wahl endet - heute, um fünf."], "de") == ["Die US @-@ Wahl endet - heute , um fünf ."]
    settings, reference = ScoreSettings(metrics=["bleu_moses_split"]), ["Ein Mann trägt heute ein rotes T-Shirt"]
    found = score(["Ein Mann trägt heute ein rotes T-Hemd"], reference, settings)
    assert found.bleu_moses_split == pytest.approx(100 * (8 / 9 * 7 / 8 * 6 / 7 * 5 / 6) ** 0.25)
    assert score([reference[0].lower()], reference, settings).bleu_moses_split < 50


def test_sentences_without_any_reference_are_counted():
    [warning] = score_warnings(
        ["A dog.", "A cat.", "A cow."], [["", " ", "A cow."], ["A dog.", "", ""]], ScoreSettings()
    )
    assert "1 of the 3" in warning
