"""Parse the name of a column, key or file into a label: a role (source or target), a language, or both."""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fpharness.translation.data.text import clean

_ROLES = {
    **dict.fromkeys(("source", "src", "input", "original", "quelle", "quelltext", "ausgangstext"), "source"),
    **dict.fromkeys(("target", "tgt", "trg", "output", "translation", "translated", "reference", "ref"), "target"),
    **dict.fromkeys(("ziel", "zieltext", "übersetzung"), "target"),
}
_FILLER = re.compile(
    r"(text|sentence|sent|segment|phrase|word|term|string|lang|language|column|col|side|l(?=\d))s?(\d*)"
)
_ID = re.compile(r"(?i:(.*[\s_.-]|doc|line|seg|sent)?(id|idx|index|key|no|nr|num|number|g?uu?id|#)\.?)|.*[a-z]I[dD]")
_TEXT = re.compile(r"(?i)(.*\.)?(text|sentence|segment|content|caption|utterance|message|string|translation|value)s?")
_TAG = re.compile(r"[a-z]{2,3}(-([a-z]{2}|[a-z]{4}|\d{3})){0,2}")
# People often write these country codes in place of the language's code.
_COUNTRIES = {"cn": "zh", "cz": "cs", "gr": "el", "jp": "ja", "ua": "uk", "vn": "vi"}
# Nearly any three letters are the code of some language. So a code gets a higher weight if its language is common, and
# a lower one if the code is also an everyday word.
_COMMON = """
    ar bg bn ca cmn cs da de el en es et fa fi fr he hi hr hu id it ja ko lt lv nb nl no pl pt ro ru sk sl sr sv sw ta
    th tr uk ur vi zh
""".split()  # noqa: SIM905
_EVERYDAY = """
    am an as be he hi in is it la my ne no oh or se si so te to tu aka arm cat fin her lit man may nor run sin sun war
    yes non oui nie nej nei sim the and one two not you she der die das und ein les une los las
    alt doc ids idx key num pos raw row seg tag uid url csv tmx tsv txt xml
""".split()  # noqa: SIM905


class Label(NamedTuple):
    role: str | None  # "source" or "target"
    language: str | None  # the shortest code, without script or region
    variety: str  # the part that tells similar labels apart, as in en-GB or text2
    weight: int  # our confidence, from 0 to 4, that this is a column's name and not a word in a row of data
    everyday: bool = False  # whether it is also a common word, like "it"


@cache
def _names(kind: str, language: str) -> Any:
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/{language}/name_to_{kind}.marisa"))


def _code_of(kind: str, name: str) -> str | None:
    """Look up a CLDR name, in English and then in any language. Unlike langcodes.find, match only the whole name."""
    found = (_names(kind, language).get(name.casefold().replace("’", "'")) for language in ("en", "und"))
    return next((codes[0].decode() for codes in found if codes), None)


def _language_of(tag: str) -> str | None:
    if len(tag) == 2 and tag in _COMMON:  # importing langcodes takes longer than reading a small corpus
        return tag
    import langcodes

    return langcodes.Language.get(tag).language if langcodes.tag_is_valid(tag) else None


def _by_code(spelling: str) -> Label | None:
    tag = _COUNTRIES.get(spelling.casefold(), spelling.casefold())
    if not _TAG.fullmatch(tag) or tag == "in":  # "in" was the code for Indonesian until 1989
        return None
    language, variety = _language_of(tag), tag.partition("-")[2]
    everyday = tag in _EVERYDAY
    if language is None or (everyday and len(language) > 2):
        return None
    if language == "en" or variety:
        return Label(None, language, variety, 4 if len(language) == 2 or len(variety) == 4 else 1)
    penalty = everyday + (spelling.istitle() and (everyday or language not in _COMMON))
    return Label(None, language, "", max(0, 1 + (language in _COMMON) - penalty), everyday)


def _by_name(words: list[str]) -> Label | None:
    for end in range(len(words), 0, -1):
        name, rest = (" ".join(part).casefold() for part in (words[:end], words[end:]))
        found = _code_of("language", name) if len(name) > 3 or not name.isascii() else None
        if found and (not rest or _code_of("territory", rest) or _code_of("script", rest) or len(rest) == 2):
            language, _, variety = found.partition("-")
            return Label(None, language, variety or rest, 3 if len(language) == 2 else 1)
    return None


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s_/.,-]+", re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z])", " ", text))


def _language(text: str, words: list[str]) -> Label | None:
    spaced = len(words) > 1 and " ".join(words) in text  # "it is" is not Italian as spoken in Iceland
    return (None if spaced else _by_code("-".join(words))) or _by_name(words)


@lru_cache(4096)
def label_of(name: str) -> Label | None:
    """Parse a name such as ``Source text``, ``eng_Latn``, ``Français (Canada)`` or ``sentence2``, or return None."""
    name = clean(name).strip('"#*<> ')
    if len(name) > 60 or name.endswith((".", ",")):
        return None
    bracketed = " ".join(map("".join, re.findall(r"[(\[](.*?)[)\]]|:(?! )(.*)", name)))
    text = re.sub(r"[(\[].*?[)\]]|:(?! ).*", "", name)
    words = _words(text)
    role = next((_ROLES[word.casefold()] for word in words if word.casefold() in _ROLES), None)
    rest = [word for word in words if word.casefold() not in _ROLES and not _FILLER.fullmatch(word.casefold())]
    if rest and (label := _language(text, rest)):
        return label._replace(role=role, variety=label.variety or bracketed, weight=4 if role else label.weight)
    if not words or (rest and (rest == words or not re.fullmatch(r"\d|[abAB]", "".join(rest)))):
        return None
    if not rest and (label := _language(bracketed, _words(bracketed))):
        return label._replace(role=role, weight=4)
    numbered = bool(rest) or text.strip()[-1].isdigit()
    return Label(role, None, "" if role and not numbered else text.casefold(), 4 if role else int(numbered))


def names_id(name: str) -> bool:
    return bool(_ID.fullmatch(clean(name)))


def names_text(name: str) -> bool:
    """Return True if this is a usual name for a column of sentences, such as ``text``, ``source`` or ``German``."""
    return bool(_TEXT.fullmatch(clean(name)) or ((label := label_of(name)) and label.weight >= 2))


def find_named(names: list[str], wanted: str) -> list[int]:
    """Return a list with the index of ``wanted`` in ``names``.

    If no name matches exactly, return the indices of all names with the same language or role.
    """
    if exact := [i for i, name in enumerate(names) if clean(name).casefold() == clean(wanted).casefold()]:
        return exact[:1]
    if (goal := label_of(wanted)) is None or not (goal.language or goal.role):
        return []
    alike = {
        i: label
        for i, label in enumerate(map(label_of, names))
        if label and (label.language == goal.language if goal.language else label.role == goal.role)
    }
    same_variety = [i for i, label in alike.items() if goal.variety and label.variety == goal.variety]
    return same_variety or [i for i, label in alike.items() if not (goal.variety and label.variety)]
