"""Masking API tokens, keys and passwords in a command, and in any text that may quote the command.

A secret is recognized by the name of its option or variable, by its place in a URL, or by its issuer's prefix.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

MASK = "***"

_SECRET = (
    r"(?:[\w.-]*(?:secret|passw(?:or)?d|passphrase|credentials?|auth)(?:[-_]?(?:key|token))?"
    r"|[\w.-]*(?:api|access|private|hf|hub|wandb|bearer)[-_.]?(?:key|token)|-*(?:token|pass|pwd|sig))"
)
# A name like this holds a secret only if its value looks random. So the value of --pad-token is not masked.
_MAYBE = r"[\w.-]*(?:token|key|signature)"
_RANDOM = r"(?:(?=[\w.~+/=%-]*\d)[\w.~+/=%-]{8,}|[\w.~+/=%-]{16,})"
_ISSUED = r"(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"
_IN_TEXT = re.compile(
    "|".join(
        (
            rf"(?<![\w.-])(?i:{_SECRET})(?:=|: )[\"']?(?!Bearer )([^\s\"'&]+)",
            rf"(?<![\w.-])(?i:(?=-){_SECRET}) +[\"']?(?!-)([^\s\"'&]+)",
            rf"(?<![\w.-])(?i:{_MAYBE})(?:=|: | +(?<=\w )(?=\S*\d))[\"']?({_RANDOM})",
            rf"[\"'](?i:{_SECRET})[\"'] *: *[\"'](?!Bearer )([^\"']+)",
            rf"(?i:{_SECRET}|{_MAYBE})[\"'] *: *[\"']({_RANDOM})",
            r"://[^\s/:@]*:([^\s/@]+)@",
            rf"://({_RANDOM})@",
            r"(?i:\bbearer +|\bauthorization: *\w+ +)([\w.~+/=-]{8,})",
            rf"(?<![\w/-])({_ISSUED})",
        )
    )
)


def _is_value_of_a_secret(option: str, word: str) -> bool:
    if not option.startswith("-") or word.startswith("--") or word.lower() in ("true", "false", "none", ""):
        return False
    return bool(
        re.fullmatch(_SECRET, option, re.I) or (re.fullmatch(_MAYBE, option, re.I) and re.fullmatch(_RANDOM, word))
    )


def _mask_match(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span(match.lastindex or 0))
    return match[0][:start] + MASK + match[0][end:]


def masked_words(words: Sequence[str]) -> list[str]:
    return [
        MASK if _is_value_of_a_secret(option, word) else _IN_TEXT.sub(_mask_match, word)
        for option, word in pairwise(["", *words])
    ]


def masked(text: str, command: Sequence[str] = ()) -> str:
    """Mask whatever looks like a secret. Also mask each secret of six or more characters that ``command`` holds."""
    values = [word for option, word in pairwise(command) if _is_value_of_a_secret(option, word)]
    values += [match[match.lastindex or 0] for word in command for match in _IN_TEXT.finditer(word)]
    for secret in sorted((value for value in values if len(value) >= 6), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _IN_TEXT.sub(_mask_match, text)
