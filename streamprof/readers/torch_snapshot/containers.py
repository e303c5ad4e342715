"""The forms in which a snapshot is saved, and the pickle inside them."""

import base64
import binascii
import re
from collections.abc import Iterator

from streamprof.base.errors import InputError
from streamprof.readers.io.source import Source

# Any binary pickle, and an old one that opens with a global: either deserves its own message.
_PICKLE = re.compile(rb"\x80[\x02-\x05][\x95}\](cX\x8c\x8a]|c[\w.]+\n[\w.]+\n[(pq)]")
# The old `torch.save` begins with three pickles: a magic number, a version and the system's sizes.
_OLD_SAVE = re.compile(rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\..{,300}?uu\.(?=\x80)", re.DOTALL)
_PAGE = re.compile(rb'local_files\s*=\s*\[\s*\{[^{}]{0,1000}?"base64"\s*:\s*"')
_FIRST_KEYS = rb"segments|device_traces|allocator_settings|external_annotations|host_\w+s"
_SEGMENT_KEYS = rb"total_size|active_size"
_JSON = re.compile(
    rb'\s*(?:\{\s*"(?:%s)"|\[\s*\{[^[]{0,1000}"(?:%s)")' % (_FIRST_KEYS, _SEGMENT_KEYS)
)
_JSON_SIGN = re.compile(rb'"(?:device_traces|allocator_settings|%s)"\s*:' % _SEGMENT_KEYS)


def is_pickle(head: bytes) -> bool:
    return _PICKLE.match(head) is not None


def is_json(head: bytes) -> bool:
    return bool(_JSON.match(head) and _JSON_SIGN.search(head))


def is_page(head: bytes) -> bool:
    """The viewer's page, from `_memory_viz.trace_plot` and its like."""
    return head.lstrip()[:1] == b"<" and _PAGE.search(head) is not None


def pickle_blocks(source: Source) -> Iterator[bytes]:
    head = source.head
    if not is_pickle(head) and (page := _PAGE.search(head)):
        return _from_base64(source.blocks(page.end()), source.name)
    preamble = _OLD_SAVE.match(head)
    return source.blocks(preamble.end() if preamble else 0)


def _from_base64(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        text, quote, _ = (held + block).partition(b'"')
        whole = len(text) - len(text) % 4
        try:
            yield base64.b64decode(text[:whole], validate=True)
        except binascii.Error as error:
            raise InputError(
                f"{name} is a viewer's page whose snapshot is damaged ({error}); copy it again"
            ) from None
        held = text[whole:]
        if quote:
            return
