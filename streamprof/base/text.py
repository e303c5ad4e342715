"""Keeps users' text harmless and short."""

import re

# Controls, lone surrogates, non-characters, line separators and direction overrides.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u2028-\u202e\u2066-\u2069]")

OTHER = "(other)"  # the key of whatever a capped table leaves out


def printable(text: str) -> str:
    """Spells out the characters that a terminal would act on or XML cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str) -> str:
    """Spells out only what UTF-8 cannot hold: lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


def shorten(text: str, limit: int) -> str:
    """Cuts the middle, since both ends of a path or a name tell the most."""
    if len(text) <= limit:
        return text
    head = (limit - 1) // 3
    return f"{text[:head]}…{text[len(text) - (limit - 1 - head) :]}"
