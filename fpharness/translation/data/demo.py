"""Generate the synthetic demo corpus from a small English-to-German grammar.

A model must learn agreement (gender, number, case and adjective endings) and three reorderings: the verb comes second
after a fronted adverb, last after "weil", and an infinitive or a participle goes to the end of its clause.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

SIZES = {"test": 500, "val": 300, "train": 20_000}


def _table(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


# Each noun has its English singular and plural, its gender, and its German singular and plural.
_ANIMATE = _table("""
    dog dogs m Hund Hunde, cat cats f Katze Katzen, child children n Kind Kinder, teacher teachers m Lehrer Lehrer,
    woman women f Frau Frauen, man men m Mann Männer, horse horses n Pferd Pferde, bird birds m Vogel Vögel,
    sister sisters f Schwester Schwestern, girl girls n Mädchen Mädchen, king kings m König Könige,
    cow cows f Kuh Kühe""")
_THINGS = _table("""
    book books n Buch Bücher, ball balls m Ball Bälle, flower flowers f Blume Blumen, house houses n Haus Häuser,
    table tables m Tisch Tische, lamp lamps f Lampe Lampen, key keys m Schlüssel Schlüssel, door doors f Tür Türen,
    picture pictures n Bild Bilder, hat hats m Hut Hüte""")
_ADJECTIVES = _table("small klein, big groß, young jung, beautiful schön, red rot, new neu, green grün, good gut")
# Each verb has its infinitive, third person and participle, first in English and then in German.
_VERBS = _table("""
    see sees seen sehen sieht gesehen, find finds found finden findet gefunden, buy buys bought kaufen kauft gekauft,
    carry carries carried tragen trägt getragen, paint paints painted malen malt gemalt,
    love loves loved lieben liebt geliebt, take takes taken nehmen nimmt genommen,
    wash washes washed waschen wäscht gewaschen""")
_MODALS = _table("can kann können, must muss müssen, will wird werden")
_ADVERBS = _table("today heute, now jetzt, sometimes manchmal, perhaps vielleicht, fortunately glücklicherweise")
_DEFINITE = {"m": "der", "f": "die", "n": "das"}

T = TypeVar("T")


def _pick(rng: random.Random, choices: Sequence[T]) -> T:
    return choices[int(rng.random() * len(choices))]  # only random() is stable across Python versions


def _noun_phrase(rng: random.Random, nouns: list[list[str]], accusative: bool) -> tuple[str, str, bool]:
    singular, plural, gender, german, german_plural = _pick(rng, nouns)
    many, definite = rng.random() < 0.3, rng.random() < 0.55
    if many:
        articles, ending = (("the", "die"), "en") if definite else (("some", "einige"), "e")
    elif accusative and gender == "m":
        articles, ending = ("the", "den") if definite else ("a", "einen"), "en"
    elif definite:
        articles, ending = ("the", _DEFINITE[gender]), "e"
    else:
        articles, ending = ("a", "eine" if gender == "f" else "ein"), {"m": "er", "f": "e", "n": "es"}[gender]
    english_words, german_words = [articles[0]], [articles[1]]
    if rng.random() < 0.4:
        adjective, stem = _pick(rng, _ADJECTIVES)
        english_words.append(adjective)
        german_words.append(stem + ending)
    english_words.append(plural if many else singular)
    german_words.append(german_plural if many else german)
    return " ".join(english_words), " ".join(german_words), many


def _clause(rng: random.Random, order: str) -> tuple[str, str]:
    """Return a clause in both languages. ``order`` is the German word order: Subject, Verb, Object, Infinitive."""
    subject, german_subject, many = _noun_phrase(rng, _ANIMATE, accusative=False)
    thing, german_thing, _ = _noun_phrase(rng, _ANIMATE + _THINGS, accusative=True)
    plain, third, participle, infinitive, german_third, german_participle = _pick(rng, _VERBS)
    tense = rng.random()
    if tense < 0.4:
        verb, finite, rest = (plain, infinitive, "") if many else (third, german_third, "")
    elif tense < 0.7:
        verb, finite, rest = f"{'have' if many else 'has'} {participle}", "haben" if many else "hat", german_participle
    else:
        modal, *forms = _pick(rng, _MODALS)
        verb, finite, rest = f"{modal} {plain}", forms[many], infinitive
    parts = {"S": german_subject, "V": finite, "O": german_thing, "I": rest}
    return f"{subject} {verb} {thing}", " ".join(parts[slot] for slot in order if parts[slot])


def _sentence(rng: random.Random) -> tuple[str, str]:
    if rng.random() < 0.35:
        adverb, german_adverb = _pick(rng, _ADVERBS)
        english, german = _clause(rng, "VSOI")
        english, german = f"{adverb} {english}", f"{german_adverb} {german}"
    else:
        english, german = _clause(rng, "SVOI")
    if rng.random() < 0.25:
        reason, german_reason = _clause(rng, "SOIV")
        english, german = f"{english} because {reason}", f"{german}, weil {german_reason}"
    return english[0].upper() + english[1:] + ".", german[0].upper() + german[1:] + "."


@cache
def demo_corpus() -> dict[str, list[tuple[str, str]]]:
    """Return the three splits. They do not depend on a run's seed, and no English sentence appears twice."""
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(SIZES.values()):
        pairs.setdefault(*_sentence(rng))
    remaining = iter(pairs.items())
    return {split: [next(remaining) for _ in range(size)] for split, size in SIZES.items()}
