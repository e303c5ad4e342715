"""Knows the code that makes communication buffers and caches of keys and values."""

from __future__ import annotations

import linecache
import os
import re
from functools import lru_cache
from types import CodeType

from streamprof.events.roles import DDP_BUCKET, KV_CACHE, Role, pytorch_role

__all__ = ["DDP_BUCKET", "KV_CACHE", "Role", "names_a_cache", "of_line", "of_pytorch"]

_KEY_OR_VALUE = r"(?:kv|k|v|keys?|values?|key_?values?)"
_CACHE_NAME = re.compile(
    rf"(?<![a-z])(?:{_KEY_OR_VALUE}_?caches?|(?:cached?|past)_{_KEY_OR_VALUE})(?![a-z])", re.I
)
_ASSIGNMENT = re.compile(r"([^=(#]+)=\s*torch\.(?:cat|concat|zeros|empty)")


def of_pytorch(code: CodeType) -> Role | None:
    """The role of what one of PyTorch's own functions allocates."""
    return pytorch_role(code.co_filename, code.co_name)


def of_line(code: CodeType, line: int) -> Role | None:
    """The role of what a line of the program allocates, where its names leave no doubt."""
    owner = getattr(code, "co_qualname", "").rpartition(".")[0]
    assignment = _ASSIGNMENT.match(linecache.getline(code.co_filename, line))
    is_cache = (
        code.co_filename.endswith(os.path.join("transformers", "cache_utils.py"))
        or (names_a_cache(owner) and code.co_name in ("__init__", "update", "append"))
        or (assignment is not None and names_a_cache(assignment[1]))
    )
    return KV_CACHE if is_cache else None


@lru_cache(maxsize=1024)
def names_a_cache(name: str) -> bool:
    return _CACHE_NAME.search(name) is not None
