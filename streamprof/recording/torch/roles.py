"""Knows the code that makes communication buffers and caches of keys and values."""

from __future__ import annotations

import linecache
import os
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Role(NamedTuple):
    category: str
    name: str | None = None  # with one, the tensor keeps this role even if a gradient views it


KV_CACHE = Role("kv_cache")
DDP_BUCKET = Role("communication", "DDP bucket")
_ALL_GATHER = Role("communication", "FSDP all-gather")
_COMMUNICATION = Role("communication")

_PYTORCH_FUNCTIONS = {
    ("parallel/distributed.py", "_ddp_init_helper"): DDP_BUCKET,
    ("parallel/distributed.py", "_pre_forward"): DDP_BUCKET,
    ("_fsdp_param.py", "init_all_gather_outputs"): _ALL_GATHER,
    ("_fsdp_param.py", "alloc_storage"): _ALL_GATHER,
    ("_fsdp_collectives.py", "foreach_all_gather"): _ALL_GATHER,
    ("_flat_param.py", "_alloc_padded_unsharded_flat_param"): _ALL_GATHER,
    ("fsdp/_runtime_utils.py", "_reduce_grad"): _COMMUNICATION,
}
_PYTORCH_FILES = (
    "distributed/distributed_c10d.py",
    "distributed/_functional_collectives.py",
    "_fsdp_collectives.py",
    "ddp_comm_hooks/default_hooks.py",
    "ddp_comm_hooks/powerSGD_hook.py",
    "parallel/comm.py",
)
_KEY_OR_VALUE = r"(?:kv|k|v|keys?|values?|key_?values?)"
_CACHE_NAME = re.compile(
    rf"(?<![a-z])(?:{_KEY_OR_VALUE}_?caches?|(?:cached?|past)_{_KEY_OR_VALUE})(?![a-z])", re.I
)
_ASSIGNMENT = re.compile(r"([^=(#]+)=\s*torch\.(?:cat|concat|zeros|empty)")


def of_pytorch(code: CodeType) -> Role | None:
    """The role of what one of PyTorch's own functions allocates."""
    file = code.co_filename.replace(os.sep, "/")
    for (ending, function), role in _PYTORCH_FUNCTIONS.items():
        if code.co_name == function and file.endswith(ending):
            return role
    return _COMMUNICATION if file.endswith(_PYTORCH_FILES) else None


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
