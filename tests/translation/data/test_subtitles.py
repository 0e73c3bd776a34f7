import pytest
from corpora import SENTENCES, each, sides, table, zipped

from fpharness.errors import InputError


def srt(side, pairs=SENTENCES, times="00:00:{i:02},100 --> 00:00:{i:02},900"):
    return each(f"{{i}}\n{times}\n{{{side}}}\n", pairs)


def test_cues_are_paired_however_they_were_saved():
    retimed = "WEBVTT\n\n" + srt("t", times="00:{i:02}.200 --> 00:{i:02}.990 align:start")
    assert sides(srt("s").replace("\n", "\r\n").encode("utf-16"), retimed, "") == SENTENCES
    assert table(zipped({"film.de.SRT": srt("t"), "film.en.SRT": srt("s")}), "x.zip", columns="en,de") == SENTENCES


def test_styling_and_notes_are_removed_and_all_that_is_said_is_kept():
    source = (
        '\n1 \n00:00:01,000 --> 00:00:02,000 X1:4\n{\\an8}<I>If a < b</I>\n<font color="red">and c > d</font>\n\n'
        "2\n00:00:03,000 --> 00:00:04,000\n\n3\n00:00:05,000 --> 00:00:06,000\nIn\n1984\n"
    )
    target = (
        "WEBVTT - A film\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE Check\nthis\n\nopening\n"
        "00:01.000 --> 00:02.000\n \n<v.loud Ann Lee>Wenn<00:01.500><c.x> a &lt; b</c></v>\n \nsecond\n"
        "00:03.000 --> 00:04.000\n\nNOTE empty\n\n00:05.000 --> 00:06.000\n<ruby>年<rt>ねん</rt></ruby>\n"
    )
    assert sides(source, target, ".txt") == [("If a < b and c > d", "Wenn a < b"), ("", ""), ("In 1984", "年")]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (srt("t", SENTENCES[1:]), "has 30 cues and target.srt has 29"),
        (srt("t").replace("00:00:07", "00:00:08"), r"do not line up: source.srt, line 26 is shown from 7\.1"),
        (srt("t").replace("07,900", "09,900"), "do not line up"),
        (srt("t").replace("07,100 -->", "07,100 ->"), "has 30 cues, but 29 can be read"),
        ("A title\n" + srt("t"), "not valid SRT"),
    ],
    ids=["fewer", "later", "longer", "damaged", "preamble"],
)
def test_cues_that_do_not_line_up_are_refused(target, message):
    with pytest.raises(InputError, match=message):
        sides(srt("s"), target, ".srt")


def test_subtitles_are_not_taken_for_both_sides():
    with pytest.raises(InputError, match=r"holds one side.*--train-src"):
        table(srt("s"), "film.srt")
