import json
import re
import shlex
from pathlib import Path

import pytest
from corpora import SENTENCES, each, table

from fpharness.errors import InputError
from fpharness.observer import SILENT
from fpharness.translation.data.columns.headers import named_header
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.formats import legacy
from fpharness.translation.data.settings import DataSettings

GLOSSARY = [("dog", "Hund"), ("cat", "Katze"), ("we", "wir"), ("house", "Haus"), ("tree", "Baum")]
LAYOUTS = {
    "WikiMatrix": "1.{i}05\t{s}\t{t}",
    "Tatoeba's pairs": "{i}\t{s}\t9{i}\t{t}",
    "Tatoeba Challenge": "eng\tdeu\t{s}\t{t}",
    "Anki": "{s}\t{t}\tCC-BY 2.0 (France) Attribution: tatoeba.org #{i} (CM) & #7{i} (ann)",
    "ParaCrawl": "https://a.example/{i}\thttp://b.example/de?p={i}\t{s}\t{t}\t0.{i}\t9f{i}ab",
    "NLLB": "{s}\t{t}\t1,{i}\t1e-0{k}\tcrawl-data/CC-MAIN/{i}.gz\t_",
    "a constant": "The Book of Beasts\t{s}\t{t}",
    "alignments": "0-0 1-{k} 2-{i}\t{s}\t{t}",
    "dates and keys": "2024-01-{i:02} 10:00:00\tmenu.item_{k}\t{s}\t{t}",
    "verses": "Genesis 1:{i}\t{s}\t{t}",
    "a phrasebook": "English\tGerman\t{s}\t{t}",
    "fast_align": "{s} ||| {t}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_two_columns_of_sentences_are_taken_in_their_order(layout):
    assert table(each(LAYOUTS[layout]), "corpus.txt") == SENTENCES


def test_categories_and_sparse_remarks_are_left_out_and_the_note_says_so():
    rows = [f"{('news', 'web', 'legal texts')[i % 3]}\t{s}\t{t}\t" for i, (s, t) in enumerate(SENTENCES)]
    rows[4] += "Please check this one again."
    assert table("\n".join(rows), notes=(notes := [])) == SENTENCES
    assert "the source is column 2 and the target column 3" in notes[0] and "Left out column 1" in notes[0]


@pytest.mark.parametrize(
    ("header", "layout"),
    [
        ("source\ttarget\ten\tde", "https://a.example/{i}\tweb\t{s}\t{t}"),
        ("source\ttarget\tsource_text\ttarget_text", "en\tde\t{s}\t{t}"),
        ("id\ten", "{s}\t{t}"),
        ("id\ten\tde", "{i}\t{s}\t{t}"),
        ("target\tcomment\tsource", "{t}\tSomebody wrote {i} of these.\t{s}"),
        ("nr\tfoo\tbar", "{i}\t{s}\t{t}"),
        ("\t0\t1", "{i}\t{s}\t{t}"),
    ],
)
def test_what_a_column_holds_counts_for_more_than_its_name(header, layout):
    assert table(f"{header}\n{each(layout)}") == SENTENCES
    records = [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in each(layout).splitlines()]
    assert table("\n".join(map(json.dumps, records)), "x.jsonl") == SENTENCES


@pytest.mark.parametrize("header", ["", "en\tde\tfr\n", "English text\tGerman text\tyor\n"])
def test_three_columns_of_sentences_are_shown_with_an_option_that_works(header):
    content = header + each("{s}\t{t}\tLe numéro {i} est ici.")
    with pytest.raises(InputError, match=r"column 3.*'Le numéro 1 est ici\.'") as refusal:
        table(content)
    option = shlex.split(re.search(r"--set (.*)\.$", str(refusal.value))[1])[0]
    assert table(content, columns=option.removeprefix("data.columns=")) == SENTENCES


@pytest.mark.parametrize("layout", ["{i}\t{s}", "{s}\thttps://a.example/{i}", "eng\t{s}", "{i}\teng\t{s}", "{i}\t{k}"])
def test_one_column_of_sentences_is_refused_unless_the_user_insists(layout):
    with pytest.raises(InputError, match="does not have two columns of sentences"):
        table(each(layout))
    assert len(table(each(layout), notes=(notes := []), columns="1,2")) == len(SENTENCES)
    assert "not sentences" in notes[-1]


def test_an_untranslated_column_is_not_replaced_by_the_comments():
    with pytest.raises(InputError, match=r"data.columns"):
        table("en\tde\tcomment\n" + each("{s}\t\tAsk about number {i}."))


def test_a_sorted_corpus_may_begin_with_numbers():
    numbers = [(f"{i}.", f"{i}.") for i in range(1990)]
    assert table(each("{s}\t{t}", numbers + SENTENCES)) == numbers + SENTENCES


HEADERS = [
    *("en\tyor", "eng_Latn\tace_Arab", "en-US\ten-GB", "zh-Hans\tpt_BR", "EN\tKAB", "English\tYoruba", "ger\tfre"),
    *("Englisch\tFranzösisch", "英语\t日本語", "Español\tРусский", "English (US)\tBrazilian Portuguese"),
    *("text_en\ttext_is", "sourceString\ttargetString", "Term\tTranslation", "english\thindi", "en\tjp", "de\tfr"),
]


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("pairs", [SENTENCES, GLOSSARY], ids=["sentences", "glossary"])
def test_a_header_may_name_any_language_in_any_usual_spelling(header, pairs):
    assert table(header + "\n" + each("{s}\t{t}", pairs)) == pairs


@pytest.mark.parametrize("header", ["it\tes", "ace\tban", "sentence1\tsentence2", "fr\tewo"])
def test_above_sentences_even_a_doubtful_code_is_a_header(header):
    assert table(header + "\n" + each("{s}\t{t}")) == SENTENCES


@pytest.mark.parametrize(
    "first", ["it\tes", "he\ter", "no\tne", "cat\tkat", "man\thom", "English\tEnglisch", "source\tQuelle", "to\tzu"]
)
def test_the_first_row_of_a_glossary_is_not_a_header(first):
    assert table(first + "\n" + each("{s}\t{t}", GLOSSARY)) == [tuple(first.split("\t")), *GLOSSARY]


@pytest.mark.parametrize(
    "first", ["Yes\tJa", "yes\tja", "No\tNon", "Hi\tHej", "Hi.\tDa.", "it is\tes ist", "English: Go\tGerman: Geh"]
)
def test_a_short_first_pair_is_not_a_header(first):
    assert table(first + "\n" + each("{s}\t{t}")) == [tuple(first.split("\t")), *SENTENCES]


MENUS = [("Danish", "polnisch"), ("English", "Deutsch"), ("Translation", "Original"), ("de", "en")]


@pytest.mark.parametrize("menu", MENUS)
@pytest.mark.parametrize("at", [1, 2, 3, 7])
@pytest.mark.parametrize("layout", ["{s}\t{t}", "{s},{t}", "page{i}\tpage{k}\t{s}\t{t}", "eng\tdeu\t{s}\t{t}"])
def test_a_row_of_names_below_pairs_is_a_pair(layout, at, menu):
    pairs = [*SENTENCES[:at], menu, *SENTENCES[at:]]
    assert table(each(layout, pairs), "crawl.txt") == pairs


@pytest.mark.parametrize("menu", MENUS)
def test_a_first_row_of_names_with_ids_like_the_others_is_a_pair(menu):
    assert table(each("page{i}\t{s}\t{t}", [menu, *SENTENCES])) == [menu, *SENTENCES]


def test_a_glossary_may_hold_names_of_languages():
    pairs = [*GLOSSARY[:2], ("German", "Englisch"), *GLOSSARY[2:]]
    assert table(each("{s}\t{t}", pairs)) == pairs


def test_a_row_of_names_below_pairs_does_not_answer_to_data_columns():
    with pytest.raises(InputError, match="no header"):
        table(each("{s}\t{t}", [SENTENCES[0], ("Deutsch", "English"), *SENTENCES]), columns="en,de")


@pytest.mark.parametrize(
    "title", ["Our own sentences, in their second version", "Exported,2024-01-05", "By:,Ann", "Project,Shop\n"]
)
@pytest.mark.parametrize("header", ["English,German", "source,target"])
def test_a_title_may_have_several_cells(title, header):
    assert table(f"{title}\n{header}\n" + each("{s},{t}"), "x.csv") == SENTENCES


def test_rows_that_could_be_a_title_or_pairs_are_left_to_the_user():
    first = [("Home", "Startseite"), ("English", "Deutsch")]
    content = each("{s}\t{t}", first + SENTENCES)
    with pytest.raises(InputError, match=r"data\.header=true"):
        table(content)
    assert (table(content, header=True), table(content, header=False)) == (SENTENCES, first + SENTENCES)


def test_a_stored_run_of_the_second_release_still_lacks_the_pairs_that_it_took_for_a_title():
    Path("a.tsv").write_text(each("{s}\t{t}", [SENTENCES[0], MENUS[0], *SENTENCES]))
    assert list(load_corpus(DataSettings(train="a.tsv"), SILENT, release=2).train) == SENTENCES


def test_a_language_can_be_asked_for_in_another_spelling_unless_that_is_ambiguous():
    content = "de-DE\ten-GB\ten-US\n" + each("{t}\t{s}\tColor number {i}.")
    assert table(content, columns="en_GB,German") == SENTENCES
    with pytest.raises(InputError, match="several of that language"):
        table(content, columns="en,de")


def test_a_first_record_that_lacks_a_side_does_not_swap_the_sides():
    content = '{"de": "Allein."}\n' + each('{{"en": "{s}", "de": "{t}"}}')
    assert table(content, "x.jsonl") == ["missing_column", *SENTENCES]


def test_every_language_that_the_first_release_knew_still_makes_a_header():
    others = [name for name in legacy._LANGUAGES if not name.startswith("en")]
    assert [name for name in others if named_header([["English", name], *GLOSSARY]) != 0] == []
