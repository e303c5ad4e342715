"""Finds the tensors' rects in a memory-flow SVG.

MegEngine does not escape attribute values, so its files need not be XML. They are scanned as
text, which also means that no DTD or entity is ever looked at.
"""

import codecs
import html
import re
from collections.abc import Iterator

from streamprof.readers.io.source import Source
from streamprof.readers.megengine.names import SVG_NAMESPACE

MAX_ELEMENT = 2**18  # characters

Tags = dict[str, str]

_PREFIX = re.compile(rf"""xmlns:([\w.-]+)\s*=\s*["']{re.escape(SVG_NAMESPACE)}["']""")
_MARK = re.compile(
    r"<(?:[\w.-]{1,32}:)?(svg|rect)(?=\s)|</(?:[\w.-]{1,32}:)?svg\s*>|<!--.*?-->", re.S
)
_ATTRIBUTE = re.compile(r"""\s+([\w:.-]+)\s*=\s*(?:"([^"]*)"|'([^']*)')""")
# A raw name may hold quotes; it ends where MegEngine's next attribute begins.
_RAW_NAME = re.compile(r' (tag:name)="((?:(?!" tag:\w+=").)*?)"(?= tag:address=")', re.S)
_END = re.compile(r"\s*/?>(\s*</rect>)?")
_REFERENCE = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")


class Rects:
    """One pass over a picture."""

    def __init__(self, source: Source) -> None:
        self._blocks = source.blocks()
        prefix = _PREFIX.search(source.head.decode(errors="replace"))
        self._prefix = f"{prefix[1] if prefix else 'tag'}:"
        self.is_ours = b"<!-- streamprof " in source.head.partition(b"<svg")[0]
        self.root: Tags = {}
        self.closed = False  # the picture's end was met
        self.unreadable = 0

    def tensors(self) -> Iterator[Tags]:
        """Each tensor's attributes in MegEngine's namespace, without their prefix."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text, last = "", False
        while not last:
            block = next(self._blocks, None)
            last = block is None
            text += decoder.decode(block or b"", final=last)
            # An element that starts before `limit` is whole.
            position, limit = 0, len(text) if last else len(text) - MAX_ELEMENT
            while (mark := _MARK.search(text, position)) and mark.start() < limit:
                position = mark.end()
                if mark[1] is None:
                    self.closed |= mark[0].startswith("</")
                    continue
                self.closed = False
                tags, position = self._element(text, position)
                if tags is None:
                    self.unreadable += not last or ">" in text[position:]  # else it is only cut
                elif mark[1] == "svg":
                    self.root = self.root or tags
                elif tags.get("type") == "tensor":
                    yield tags
            text = text[max(position, limit) :]

    def _element(self, text: str, position: int) -> tuple[Tags | None, int]:
        stop, tags = position + MAX_ELEMENT, {}
        while found := _RAW_NAME.match(text, position, stop) or _ATTRIBUTE.match(
            text, position, stop
        ):
            position = found.end()
            if found[1].startswith(self._prefix):
                tags[found[1].removeprefix(self._prefix)] = found[found.lastindex or 0]
        end = _END.match(text, position, stop)
        if end is None:
            return None, position
        # Only MegEngine itself closes an empty rect with a tag of its own.
        if self.is_ours or end[1] is None or self._prefix != "tag:":
            tags = {key: _unescaped(value) for key, value in tags.items()}
        return tags, end.end()


def _unescaped(value: str) -> str:
    return _REFERENCE.sub(lambda match: html.unescape(match[0]), value) if "&" in value else value
