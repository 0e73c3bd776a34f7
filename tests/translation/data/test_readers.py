import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from corpora import sides, table, tarred, zipped
from hypothesis import given
from hypothesis import strategies as st
from xopen import zstd

from fpharness.errors import InputError
from fpharness.translation.data.formats.readers import read_aligned, read_table
from fpharness.translation.data.formats.reading import Reading
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import MAX_LINE_CHARS, clean, read_lines

PAIRS = [('"Hi," she said.', "„Hallo“, sagte sie."), ("Cheese; coffee", "Käse; Kaffee"), ("No", "Nein")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)

words = st.text("abcäéñß中😀\"',;.<&\\", min_size=1, max_size=6)
sentences = st.lists(words, min_size=1, max_size=5).map(" ".join)
corpora = st.lists(st.tuples(sentences, sentences), min_size=2, max_size=8)


PACKINGS = {
    "": lambda name, data: data,
    ".gz": lambda name, data: gzip.compress(data),
    ".bz2": lambda name, data: bz2.compress(data),
    ".xz": lambda name, data: lzma.compress(data),
    ".zst": lambda name, data: zstd.compress(data),
    ".zstd": lambda name, data: b"\x5e\x2a\x4d\x18\x02\0\0\0ab" + zstd.compress(data),  # after a skippable frame
    ".zip": lambda name, data: zipped({name: data, "__MACOSX/._x": b"\0"}),
    ".tgz": lambda name, data: tarred({f"../{name}": data}),
}


@st.composite
def spellings(draw):
    """Draw a function that saves lines with some encoding, line ending, normalization and compression."""
    line_end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    ending = line_end * draw(st.integers(0, 3))
    encoding, mark = draw(
        st.sampled_from([("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")])
    )
    form, suffix = draw(st.sampled_from(["NFC", "NFD"])), draw(st.sampled_from(list(PACKINGS)))

    def save(folder, name, lines):
        data = (mark + unicodedata.normalize(form, line_end.join(lines)) + ending).encode(encoding)
        (path := Path(folder, f"ü [x] {name}{suffix}")).write_bytes(PACKINGS[suffix](name, data))
        return str(path)

    return save


def csv_line(cells, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="").writerow(cells)
    return buffer.getvalue()


FORMATS = {
    "a.tsv": lambda s, t: f" {s}  \t {t} ",
    "b.txt": lambda s, t: f"{s}\t{t}\tCC-BY, someone",
    "c.csv": lambda s, t: csv_line([s, t], ","),
    "d.csv": lambda s, t: csv_line([s, t], ";"),
    "e.jsonl": lambda s, t: json.dumps({"id": 1, "target": t, "source": s}),
    "f.txt": lambda s, t: json.dumps({"translation": {"en": s, "de": t}}, ensure_ascii=False),
}


@given(corpora, st.sampled_from(list(FORMATS)), spellings())
def test_every_spelling_of_a_table_gives_the_same_pairs(pairs, name, save):
    header = [FORMATS[name]("source", "target")] if name.endswith("csv") else []  # else the separator can be ambiguous
    with tempfile.TemporaryDirectory() as folder:
        path = save(folder, name, header + [FORMATS[name](*pair) for pair in pairs])
        assert [(row.source, row.target) for row in read_table(path, Reading(DataSettings(), [].append))] == pairs


@given(corpora, spellings(), spellings())
def test_every_spelling_of_aligned_files_gives_the_same_pairs(pairs, save_source, save_target):
    sources, targets = zip(*pairs, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = read_aligned(save_source(folder, "en", sources), save_target(folder, "de", targets), DataSettings())
        assert [(row.source, row.target) for row in rows] == pairs


@given(st.lists(sentences, min_size=1), st.sampled_from("\r\u2028\u2029\x85\t\0\x0b\x0c\x1c"), st.integers(1, 9))
def test_stray_characters_are_spaces_and_never_end_a_line(lines, stray, block):
    class Trickle(io.BytesIO):
        def read1(self, size):
            return super().read1(block)

    data = "".join(line.replace(" ", stray) + "\n" for line in lines).encode()
    assert [clean(line) for line in read_lines(Trickle(data), "x")] == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("named", [None, "cp1252"])
def test_a_byte_order_mark_decides_the_encoding(encoding, named):
    assert table(f"\ufeff{TSV}".encode(encoding), encoding=named) == PAIRS
    document = json.dumps([{"source": source, "target": target} for source, target in PAIRS], ensure_ascii=False)
    assert table(f"\ufeff{document}".encode(encoding), "x.json", encoding=named) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("named", [None, "latin-1", "utf-16"])
@pytest.mark.parametrize("text", ["Yes", "Käse\r\nJa\r\n", "Да\nНет\n", "你好\n", "ਕਰ\nਘਰ\n", '["Yes", "No"]'])
def test_utf16_without_a_mark_is_refused_until_its_byte_order_is_named(encoding, named, text):
    data, suffix = text.encode(encoding), ".json" if text.startswith("[") else ".txt"
    with pytest.raises(InputError, match=r"data\.encoding"):
        sides(data, data, suffix, encoding=named)
    assert sides(data, data, suffix, encoding=encoding) == sides(text, text, suffix)


def test_one_nul_at_the_end_of_a_line_is_not_taken_for_utf16():
    assert table(TSV.replace("\n", "\0\n", 1)) == PAIRS


def test_another_encoding_names_the_file_the_line_and_the_remedy():
    data = "a\tb\nCheese\tKäse\n".encode("cp1252")
    with pytest.raises(InputError, match=r"corpus\.tsv, line 2.*--set data\.encoding="):
        table(data)
    assert table(data, encoding="cp1252")[1] == ("Cheese", "Käse")


def test_an_endless_line_is_refused_without_reading_it():
    class Endless:
        served = 0

        def read1(self, size):
            self.served += size
            return b"x" * size

    with pytest.raises(InputError, match="line 1: a line may hold at most 1,048,576"):
        list(read_lines(stream := Endless(), "x"))
    assert stream.served < 1.2 * MAX_LINE_CHARS
    assert len(next(read_lines(io.BytesIO(b"x" * MAX_LINE_CHARS + b"\n"), "x"))) == MAX_LINE_CHARS


@pytest.mark.parametrize("header", ["source\ttarget", "EN\tDE", "English\tGerman", "Source text\tTarget text"])
@pytest.mark.parametrize("title", ["", "My corpus\t\n\n"])
def test_a_header_and_its_title_are_passed_over_with_a_note(header, title):
    assert table(f"{title}{header}\n{TSV}", notes=(notes := [])) == PAIRS
    assert "Skipped the header" in notes[0] and "column 1 (" in notes[0]
    assert ("My corpus" in notes[0]) == bool(title)


def test_the_user_can_overrule_the_header():
    assert table(f"en\tde\n{TSV}", header=False) == [("en", "de"), *PAIRS]
    assert table(f"left\tright\n{TSV}", header=True) == PAIRS


def test_columns_and_keys_can_be_named():
    numbered = "".join(f"{i}\t{source}\t{target}\n" for i, (source, target) in enumerate(PAIRS))
    assert table(numbered, columns="2,3") == PAIRS
    assert table(f"id\tfoo\tbar\n{numbered}", columns="bar,foo") == [(target, source) for source, target in PAIRS]
    assert table('{"translation": {"de": "Ja", "en": "Yes"}}', "x.jsonl", columns="en,de") == [("Yes", "Ja")]
    with pytest.raises(InputError, match="names 'fr', but"):
        table(f"en\tde\n{TSV}", columns="en,fr")


def test_a_row_whose_sides_are_unclear_is_never_paired():
    assert table(f"{TSV}one\ttab too\tmany\nalone\n")[3:] == ["extra_column", "missing_column"]


def test_csv_fields_may_span_lines_but_an_open_quote_is_an_error():
    assert table('en,de\n"a\nb" , "c"\nd,e\n', "x.csv") == [("a b", "c"), ("d", "e")]
    with pytest.raises(InputError, match="line 3: the quotation marks"):
        table('en,de\na,b\n"c,d\ne,f\ng,"h"\n', "x.csv")


def test_the_only_member_with_pairs_is_found_and_another_can_be_named():
    files = {"_about.txt": "Pairs, from a site.\nSee its terms.\nThanks.\n", "deu.txt": TSV}
    assert table(zipped(files), "x.zip") == PAIRS
    with pytest.raises(InputError, match=r"Name one, as in x\.zip::deu\.txt"):
        table(zipped(files | {"more.tsv": "a\tb"}), "x.zip")
    assert table(zipped(files | {"more.tsv": "a\tb"}), "x.zip::more.tsv") == [("a", "b")]
    assert [path.name for path in Path().iterdir()] == ["x.zip"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (gzip.compress(TSV.encode() * 50)[:-20], "x.tsv.gz", "damaged or cut short"),
        (zstd.compress(TSV.encode() * 50)[:-9], "x.tsv.zst", "damaged or cut short"),
        (gzip.compress(TSV.encode())[:12] + bytes(range(255, 0, -1)), "x.tsv.gz", "damaged or cut short"),
        (zipped({"a": TSV})[:-30], "x.zip", "damaged or cut short"),
        (zipped({"a": TSV}), "x.zip::b", "no member b"),
        (zipped({"[Content_Types].xml": ""}), "x.xlsx", "Save it as CSV"),
        (b"", "x.tsv", "is empty"),
        (b"A dog, running.\nA cat.\nA bird.\n", "x.en", "--train-src"),
        (b'{"source": "a", "target": "b"}\n{"source": ', "x.jsonl", "line 2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_unreadable_files_get_their_cause(content, name, message):
    with pytest.raises(InputError, match=message):
        table(content, name)


@pytest.mark.parametrize(
    "content",
    [
        "src_lang,tgt_lang,src_text,tgt_text\nen,de,Yes,Ja\n",
        "id,en,de\ns1,Yes,Ja\n",
        "en,notes,de\nYes,,Ja\n",
        "Phrase list, May 2024\nEnglish,German\nYes,Ja\n",
        'en\tde\n"Yes"\tJa\n',
        '{"id": "0", "en": "Yes", "de": "Ja"}\n',
    ],
)
def test_other_columns_are_not_taken_for_the_text(content):
    assert table(content, "x.jsonl" if content.startswith("{") else "x.csv") == [("Yes", "Ja")]


def test_a_stray_tab_shows_even_if_rows_end_in_one():
    assert table("a\tb\t\nc\td\t\nGood\tday\tGuten Tag\t\n")[2] == "extra_column"


def saved(pairs, **options):
    csv.writer(buffer := io.StringIO(), delimiter="\t", **options).writerows(pairs)
    return buffer.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
@pytest.mark.parametrize("late", [('He said "stop".', 'Er sagte "halt".'), ("Two\nlines", "Zwei Zeilen")])
def test_a_spreadsheets_quoting_in_tsv_is_removed_however_late_it_comes(quoting, late):
    pairs = [*PAIRS[1:] * 700, late]
    assert table(saved(pairs, quoting=quoting), notes=(notes := [])) == [(clean(s), t) for s, t in pairs]
    assert any("removed the quotation marks" in note for note in notes)


def test_excels_quoting_of_commas_in_tsv_is_removed():
    assert table("Yes\tJa\n" + '"Yes, do"\t"Ja, bitte"\n' * 3) == [("Yes", "Ja"), *[("Yes, do", "Ja, bitte")] * 3]


def test_quotation_marks_that_may_be_text_are_kept_and_named_and_the_user_decides():
    content = 'One\tEins\n"Go."\t"Geh."\n'
    assert table(content, notes=(notes := []))[1] == ('"Go."', '"Geh."')
    assert "line 2 has a field in quotation marks" in notes[0] and "data.quoting=true" in notes[0]
    assert table(content, quoting=True)[1] == ("Go.", "Geh.")
    assert table(saved(PAIRS), quoting=False)[0][0] == '"""Hi,"" she said."'
    speech = [('"Go on,', "„Weiter,"), ('and on."', "immer weiter.“"), *PAIRS]
    assert table("".join(f"{s}\t{t}\n" for s, t in speech), notes=(notes := [])) == speech
    assert len(notes) == 1


@pytest.mark.parametrize(
    ("name", "pack"), [("plain.tsv.gz", bytes), ("gzipped.tsv", gzip.compress), ("xz.tsv.bz2", lzma.compress)]
)
def test_compression_is_told_by_content_and_never_by_name(name, pack):
    content = pack(f"BZh is Brittany\tBZh ist die Bretagne\n{TSV}".encode())
    assert table(content, name)[1:] == table(zipped({name: content}), "x.zip")[1:] == PAIRS


def test_a_plain_tsv_is_not_tested_for_other_formats(monkeypatch):
    for test in ("reading.root_of", "parsers.subtitles.is_subtitles", "parsers.po.is_po"):
        monkeypatch.delattr(f"fpharness.translation.data.formats.{test}")
    assert table(TSV) == table(TSV, "deu.txt") == PAIRS


@pytest.mark.parametrize(
    "content",
    [
        '{"en":\t"Yes", "de":\t"Ja"}\n',
        '<tmx>\t<tu><tuv lang="en"><seg>Yes</seg></tuv><tuv lang="de"><seg>Ja</seg></tuv></tu></tmx>',
        '#\tA comment\nmsgid "Yes"\nmsgstr "Ja"\n',
    ],
)
def test_another_format_that_is_named_tsv_and_has_a_tab_is_still_recognized(content):
    assert table(content) == [("Yes", "Ja")]


def test_a_table_can_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(TSV.encode()))
    os.close(writer)
    assert [row[1:3] for row in read_table(f"/dev/fd/{reader}", Reading(DataSettings(), [].append))] == PAIRS
    os.close(reader)


@pytest.mark.parametrize("first_line", ["// exported today", "```json"])
def test_the_error_for_json_after_a_comment_or_code_fence_names_the_cause(first_line):
    with pytest.raises(InputError, match=r"line 1: .*comment or code fence"):
        table(f'{first_line}\n[{{"en": "Yes", "de": "Ja"}}]\n', "pairs.json")
