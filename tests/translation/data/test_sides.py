import csv
import io
import json

import pytest
from corpora import SENTENCES, as_parquet, each, sides, table, xlsx, zipped

from fpharness.errors import InputError

PAIRS = [*SENTENCES, ('"Yes," she said; no more.', "„Ja“, sagte sie; mehr nicht.")]
SOURCES, TARGETS = zip(*PAIRS, strict=True)


def saved(rows, **options):
    csv.writer(buffer := io.StringIO(), **options).writerows(rows)
    return buffer.getvalue()


def records(texts):
    return [{"id": f"s{i}", "lang": "xx", "score": len(text) / 7, "text": text} for i, text in enumerate(texts)]


WITH_IDS = {
    "objects.json": lambda texts: json.dumps(records(texts), indent=2),
    "objects.jsonl": lambda texts: "\n".join(map(json.dumps, records(texts))),
    "objects.txt": lambda texts: "\n".join(map(json.dumps, records(texts))),
    "lists.json": lambda texts: json.dumps(list(enumerate(texts))),
    "by id.json": lambda texts: json.dumps({"menu": {f"item {i}": text for i, text in enumerate(texts)}}, indent=2),
    "objects by id.json": lambda texts: json.dumps({f"k{i}": {"message": s, "note": "A"} for i, s in enumerate(texts)}),
    "header.CSV": lambda texts: saved([("id", "text"), *enumerate(texts)]),
    "id last.csv": lambda texts: saved([("Satz", "Nr."), *((s, i) for i, s in enumerate(texts))], delimiter=";"),
    "title.csv": lambda texts: saved([("My list", ""), (), ("id", "text"), *enumerate(texts)]),
    "pandas.csv": lambda texts: saved([("", 0), *enumerate(texts)]),
    "pandas.json": lambda texts: json.dumps({"id": {i: f"s{i}" for i in range(31)}, "text": dict(enumerate(texts))}),
    "verses.csv": lambda texts: saved([("Vers", "Wortlaut"), *((f"Ruth 1:{i}", s) for i, s in enumerate(texts))]),
    "bare.csv": lambda texts: saved(enumerate(texts)),
    "bare.txt": lambda texts: "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)),
    "x.parquet": lambda texts: as_parquet(records(texts)),
    "x.xlsx": lambda texts: xlsx(One=[("No.", "Sentence"), *enumerate(texts)]),
}
WITHOUT_IDS = {
    "line.json": json.dumps,
    "utf16.json": lambda texts: json.dumps(texts, indent=1, ensure_ascii=False).encode("utf-16"),
    "array.txt": lambda texts: json.dumps(texts, indent=1),
    "wrapped.json": lambda texts: json.dumps({"name": "My list", "tags": ["a"], "sentences": texts}),
    "documents.json": lambda texts: json.dumps(
        [{"title": "A", "lines": texts[:9]}, {"title": "B", "lines": texts[9:]}]
    ),
    "strings.jsonl": lambda texts: "\n".join(map(json.dumps, texts)),
    "column.csv": lambda texts: saved(zip(texts)),
    "header.csv": lambda texts: saved(zip(["text", *texts])),
    "lines.csv": "\n".join,
}


@pytest.mark.parametrize("name", WITH_IDS | WITHOUT_IDS)
def test_a_structured_file_for_each_side_gives_its_sentences(name):
    save = (WITH_IDS | WITHOUT_IDS)[name]
    assert sides(save(SOURCES), save(TARGETS), f" {name}") == PAIRS


@pytest.mark.parametrize(
    ("suffix", "header", "layout"),
    [
        (".csv", "id,text\n", "{i},{s}"),
        (".tsv", "", "{i}\t{s}"),
        (".tsv", "doc_id\tseg_id\ttext\n", "d{k}\t{i}\t{s}"),
        (".jsonl", "", '{{"text": "{s}", "sentenceId": {i}}}'),
    ],
)
def test_sides_whose_ids_disagree_are_refused(suffix, header, layout):
    *rows, last_but_one, last = each(layout).splitlines(keepends=True)
    with pytest.raises(InputError, match=r"has the id '29', but target.*has the id '30'"):
        sides(header + each(layout), "".join([header, *rows, last, last_but_one]), suffix)


def test_objects_whose_keys_disagree_are_refused():
    with pytest.raises(InputError, match="has the id 'yes'"):
        sides('{"yes": "Yes", "bye": "Bye"}', '{"bye": "Tschüss", "yes": "Ja"}', ".json")


def test_a_missing_sentence_keeps_its_place():
    expected = [("One.", "Eins."), ("", "Zwei."), ("Three.", "Drei.")]
    assert sides('["One.", null, "Three."]', '["Eins.", "Zwei.", "Drei."]', ".json") == expected
    books = (xlsx(One=[[text] if text else [] for text in side]) for side in zip(*expected, strict=True))
    assert sides(*books, ".xlsx") == expected


def test_one_of_several_columns_must_be_named():
    content = "id,first,second\n" + each("{i},{s},{t}")
    with pytest.raises(InputError, match=r"several columns.*\n.*\n.*column 2 \(first\)"):
        sides(content, content, ".csv")
    assert sides(content, content, ".csv", columns="first,3") == SENTENCES


def test_one_of_several_lists_must_be_named():
    source, target = (json.dumps({"dev": texts[:3], "train": texts[3:]}) for texts in (SOURCES, TARGETS))
    with pytest.raises(InputError, match=r"data\.columns=train\.text,train\.text"):
        sides(source, target, ".json")
    assert sides(source, target, ".json", columns="train.text,train.text") == PAIRS[3:]


def test_ids_are_not_taken_for_the_sentences_that_are_missing():
    with pytest.raises(InputError, match="no column of sentences"):
        sides(*["id,text\n" + each("{i},")] * 2, ".csv")


def test_a_stray_separator_never_cuts_a_sentence():
    with pytest.raises(InputError, match="line 32 has more columns"):
        sides(*["id,text\n" + each("{i},{s}") + "31,Well, yes.\n"] * 2, ".csv")


@pytest.mark.parametrize("layout", ['"{s}"', '["{s}"] he said', "{i},000 say: {s}", "<2de>\t{s}", "Well, {s}"])
def test_sentences_that_only_resemble_records_stay_as_they_are(layout):
    assert [s for s, _ in sides(each(layout), each("{t}"), ".txt")] == each(layout).replace("\t", " ").splitlines()


def test_the_user_can_ask_for_the_lines_as_they_are():
    assert sides('{"a": "b"}', '{"a": "c"}', ".jsonl", format="text") == [('{"a": "b"}', '{"a": "c"}')]


def test_an_archive_may_have_a_structured_file_for_each_language():
    members = {"de.csv": WITH_IDS["header.CSV"](TARGETS), "en.csv": WITH_IDS["header.CSV"](SOURCES)}
    assert table(zipped(members), "x.zip", columns="en,de") == PAIRS
