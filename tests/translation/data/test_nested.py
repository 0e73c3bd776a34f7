import json

import pytest
from corpora import SENTENCES, as_parquet, table

from fpharness.errors import InputError

SCENES = ["meeting", "phone call", "training", "small talk", "presentation", "interview"]


def documents(body):
    """Return six documents. ``body`` turns five pairs into the fields of one."""
    return [
        {"id": f"d{n}", "tag": scene, "title": f"A visit to enclosure number {n}", **body(SENTENCES[5 * n : 5 * n + 5])}
        for n, scene in enumerate(SCENES)
    ]


def turns(pairs):
    return [{"no": i, "en_speaker": "Ms. Lee", "en_text": s, "de_text": t} for i, (s, t) in enumerate(pairs)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


BODIES = {
    "objects": lambda pairs: {"authors": [{"name": "A. Lee", "city": "Old Town"}], "turns": turns(pairs)},
    "unnamed": lambda pairs: {"turns": [{"left": s, "right": t} for s, t in pairs]},
    "lists": lambda pairs: {"pairs": pairs},
    "deeper": lambda pairs: {"body": {"parts": [{"turns": turns(pairs[:2])}, {"turns": turns(pairs[2:])}]}},
    "translation": lambda pairs: {"rows": [{"translation": {"en": s, "de": t}} for s, t in pairs]},
    "side by side": lambda pairs: {"tags": ["a"], "en": [s for s, _ in pairs], "de": [t for _, t in pairs]},
    "objects side by side": lambda pairs: {
        "en": [{"text": s} for s, _ in pairs],
        "de": [{"text": t} for _, t in pairs],
    },
}


@pytest.mark.parametrize("layout", BODIES)
def test_documents_give_their_pairs_and_not_their_titles(layout):
    records = documents(BODIES[layout])
    assert table(json.dumps(records, indent=1), "x.json") == SENTENCES
    assert table(json.dumps({"data": records}), "x.json") == SENTENCES
    assert table(lines(records), "x.jsonl") == SENTENCES
    assert table(as_parquet(records), "x.parquet") == SENTENCES


def test_a_document_may_be_a_bare_list():
    assert table(json.dumps([turns(SENTENCES[:9]), turns(SENTENCES[9:])]), "x.json") == SENTENCES


@pytest.mark.parametrize("columns", ["de,en", "de_text,en_text", "turns.de_text,turns.en_text"])
def test_nested_pairs_can_be_named(columns):
    for content in (documents(BODIES["objects"]), {"title": "One", "turns": turns(SENTENCES)}):
        assert table(json.dumps(content), "x.json", columns=columns) == [(t, s) for s, t in SENTENCES]


def test_a_name_or_a_number_means_the_level_that_has_text_under_it():
    content = lines({"source": "en", "target": "de", "rows": [{"source": s, "target": t}]} for s, t in SENTENCES)
    assert table(content, "x.jsonl", columns="source,target") == table(content, "x.jsonl", columns="1,2") == SENTENCES


def test_a_single_document_may_have_other_lists():
    assert table(json.dumps(BODIES["objects"](SENTENCES)), "x.json") == SENTENCES


def test_the_documents_own_fields_can_still_be_named():
    assert table(lines(documents(BODIES["objects"])), "x.jsonl", columns="tag,title")[0][0] == "meeting"


@pytest.mark.parametrize("keys", [("source", "target"), ("left", "right")])
def test_pairs_are_not_passed_over_for_the_lists_that_they_hold(keys):
    terms = [{"source": "dog", "target": "Hund"}]
    records = [{keys[0]: s, keys[1]: t, "terms": terms, "tokens": s.split()} for s, t in SENTENCES]
    assert table(lines(records), "x.jsonl") == SENTENCES


def test_pairs_in_several_places_must_be_chosen():
    content = lines(documents(lambda pairs: {"draft": turns(pairs[:1]), "final": turns(pairs)}))
    for columns in (None, "en,de"):
        with pytest.raises(InputError, match=r"data\.columns=final\.en_text,final\.de_text"):
            table(content, "x.jsonl", columns=columns)
    assert table(content, "x.jsonl", columns="final.en,final.de") == SENTENCES


def test_nested_sentences_that_are_no_pairs_are_refused():
    chat = documents(
        lambda pairs: {"turns": [{"role": ("user", "bot")[i % 2], "says": s} for i, (s, _) in enumerate(pairs)]}
    )
    with pytest.raises(InputError, match="two columns of sentences under 'turns'"):
        table(lines(chat), "x.jsonl")


def test_lists_of_unequal_lengths_are_never_paired():
    records = documents(BODIES["side by side"])
    del records[0]["de"][0]
    assert table(lines(records), "x.jsonl") == ["missing_column"] * 5 + SENTENCES[5:]


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("entry", ["Tor", ["Tor", "Pforte"], {"en": "A gate opens.", "de": "Ein Tor geht auf."}])
@pytest.mark.parametrize("columns", [None, "en,de"])
def test_an_object_whose_keys_vary_is_left_out(size, entry, columns):
    records = [
        {"terms": {f"gate {i} {n}": entry for n in range(size)}, "en": s, "de": t} for i, (s, t) in enumerate(SENTENCES)
    ]
    records[3]["terms"] |= {"source": "Die Quelle", "target": "Das Ziel", "French": "Französisch"}
    assert table(lines(records), "x.jsonl", columns=columns) == SENTENCES
    assert table(json.dumps([{"rows": records}]), "x.json", columns=columns) == SENTENCES


def test_a_rare_language_and_a_side_with_varying_notes_can_still_be_read():
    records = [{"texts": {"en": s, ("de", "fr", "it")[i % 3]: t}} for i, (s, t) in enumerate(SENTENCES)]
    assert table(lines(records), "x.jsonl", columns="texts.en,texts.de")[::3] == SENTENCES[::3]
    records = [{"source": {"text": s, f"note {i}": t}, "target": {"text": t}} for i, (s, t) in enumerate(SENTENCES)]
    assert table(lines(records), "x.jsonl") == SENTENCES
