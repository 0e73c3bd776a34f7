import io
import json
import zipfile

import pytest
from corpora import SENTENCES, as_parquet, sides, table, xlsx, zipped

from fpharness.errors import InputError
from fpharness.translation.data.formats.limits import MAX_DEPTH, MAX_RECORD_SIZE

LINE = "x" * (MAX_RECORD_SIZE // 20)
UNIT = '<tmx><body><tu><tuv xml:lang="en"><seg>{}</seg></tuv></tu></body></tmx>'


def nested(depth):
    return '{"en": "Yes", "de": "Ja", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def workbook_with(part, text):
    with zipfile.ZipFile(io.BytesIO(xlsx(One=[["marker", "b"]]))) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    return zipped(parts | {part: parts[part].replace("marker", text).replace('"One"', f'"{text}"')})


TOO_DEEP = {
    "brackets.json": lambda: "[" * 2000,
    "late.json": lambda: json.dumps([{"en": s, "de": t} for s, t in SENTENCES * 50])[:-1] + f", {nested(MAX_DEPTH)}]",
    "x.jsonl": lambda: f"{nested(2)}\n{nested(MAX_DEPTH + 1)}",
    "x.tmx": lambda: UNIT.format("<hi>" * 2000),
    "x.xlsx": lambda: workbook_with("xl/worksheets/sheet1.xml", "<r>" * 2000),
}
# Where the format allows, the file is left unfinished. A reader that reached its end would give a different error.
TOO_LARGE = {
    "string.json": lambda: '[{"en": "' + LINE * 22,
    "list.json": lambda: '[{"en": [' + f'"{LINE}",' * 22,
    "x.csv": lambda: 'en,de\na,"' + f"{LINE}\n" * 22,
    "x.po": lambda: 'msgid ""\n' + f'"{LINE}"\n' * 22,
    "text.tmx": lambda: UNIT.format(LINE * 22)[:-40],
    "parts.tmx": lambda: UNIT.format(f"<hi>{LINE}</hi>" * 22)[:-40],
    "cell.xlsx": lambda: workbook_with("xl/worksheets/sheet1.xml", LINE * 22),
    "name.xlsx": lambda: workbook_with("xl/workbook.xml", LINE * 22),
    "x.parquet": lambda: as_parquet([{"en": LINE * 22, "de": "Ja"}]),
}


@pytest.mark.parametrize("name", TOO_DEEP)
def test_deep_nesting_is_refused(name):
    with pytest.raises(InputError, match=f"{name}.*nested at most 256 deep"):
        table(TOO_DEEP[name](), name)


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_huge_value_is_refused(name):
    with pytest.raises(InputError, match=f"{name}.*at most 10,000,000 bytes"):
        table(TOO_LARGE[name](), name)


def test_a_huge_value_outside_any_record_is_refused():
    with pytest.raises(InputError, match="at most 10,000,000 bytes"):
        table('<tmx><body note="' + LINE * 101, "x.tmx")


def test_a_huge_cue_is_refused():
    with pytest.raises(InputError, match=r"line 2: .*at most 10,000,000 bytes"):
        sides("1\n00:00:01,000 --> 00:00:02,000\n" + f"{LINE}\n" * 22, "", ".srt")


def test_a_huge_value_in_parquet_is_refused_by_the_size_of_its_column():
    with pytest.raises(InputError, match="column de: "):
        table(as_parquet([{"en": "Yes", "de": LINE * 110}]), "x.parquet")


def test_the_limits_are_on_a_record_and_brackets_in_a_string_are_not_nesting():
    assert table(nested(MAX_DEPTH), "x.jsonl") == [("Yes", "Ja")]
    records = [{"en": "Yes", "de": "Ja", "more": ['\\"[' * 100_001 + "\\", "{" * 300]}] * 22
    assert table(json.dumps(records), "x.json", columns="en,de") == [("Yes", "Ja")] * 22
