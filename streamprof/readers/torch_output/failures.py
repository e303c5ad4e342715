"""Finds each out-of-memory message, with the traceback above it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from streamprof.events import Frame
from streamprof.events.oom_message import MAX_LENGTH, OomMessage, find_ooms, parse_oom

_LOOK_BACK = 2**16
_FRAME = re.compile(r'File "([^"\n]{1,1000})", line (\d{1,9}), in (\S{1,200})')
# torchrun's and Slurm's, by which the lines of ranks that fail together can be told apart.
_RANK = re.compile(r"\[(?:rank|default)\d+\]:|^ *\d+: ")


class Failure(NamedTuple):
    message: OomMessage
    frames: tuple[Frame, ...]  # innermost first


def find_failures(text: str) -> Iterator[tuple[int, Failure]]:
    since: dict[str, int] = {}  # by rank, where its last message began
    for offset, message in find_ooms(text):
        line_start = text.rfind("\n", max(offset - _LOOK_BACK, 0), offset) + 1
        rank = _rank(text[max(line_start, offset - 200) : offset])
        above = text[max(since.get(rank, 0), offset - _LOOK_BACK) : line_start]
        since[rank] = offset
        yield offset, Failure(_unwrapped(message, text, offset), _traceback(above, rank))


def _rank(line: str) -> str:
    found = _RANK.search(line[:200])
    return found[0].strip() if found else ""


def _traceback(above: str, rank: str) -> tuple[Frame, ...]:
    frames = []
    for line in reversed(above.split("\n")):
        if _rank(line) != rank:
            continue
        if "Traceback (most recent call last)" in line:
            break
        if found := _FRAME.search(line):
            frames.append(Frame(found[3], found[1], int(found[2])))
    else:  # without its heading, frames far above are another error's
        return tuple(frames) if _FRAME.search("\n".join(above.rsplit("\n", 8)[-8:])) else ()
    return tuple(frames)


def _unwrapped(message: OomMessage, text: str, offset: int) -> OomMessage:
    """A terminal or a mail program may have broken it into lines, within words or between them."""
    if message.reserved is not None or "\n" in message.text:
        return message
    lines = text[offset : offset + MAX_LENGTH // 4].splitlines()
    readings = (parse_oom(joint.join(lines)) or message for joint in ("", " "))
    return max([message, *readings], key=lambda each: sum(fact is not None for fact in each))
