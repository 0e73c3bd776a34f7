"""Escaping a user's text for a Markdown file that we write."""

import re

_MARKUP = re.compile(r"[\\|<>\[\]*`&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain text


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
