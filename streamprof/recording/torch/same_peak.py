"""Keeps the program's peak the same where PyTorch copies under a dispatch mode.

The backward pass of `gather`, indexing, `topk` and their like fills a tensor of zeros in place.
Under any mode it makes a second one instead, which doubles the gradient of a large table.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from streamprof.recording.torch.sites import BACKWARD_CALL

# Each operator with its twin, and the nodes in which its first argument is those zeros.
_FILLS = {
    "aten::scatter_add": ("scatter_add_", "default", "Gather Cummax Cummin"),
    "aten::scatter.src": ("scatter_", "src", "Topk Sort Max Min Median Nanmedian Mode Kthvalue"),
    "aten::index_put": ("index_put_", "default", "Index"),
    "aten::index_add": ("index_add_", "default", "IndexSelect"),
    "aten::index_fill.int_Tensor": ("index_fill_", "int_Tensor", "Trace"),
    "aten::masked_scatter": ("masked_scatter_", "default", "MaskedSelect"),
    "aten::put": ("put_", "default", "Take"),
}


class InPlace:
    def __init__(self, packet: str, overload: str, nodes: str) -> None:
        self.run: Callable[..., Any] = getattr(getattr(torch.ops.aten, packet), overload)._op
        self._nodes = {f"{node}Backward{n}" for node in nodes.split() for n in range(3)}

    def applies(self, caller: FrameType | None) -> bool:
        """Only to the engine's own operators, not to those of a hook or of a custom function."""
        by_engine = caller is None or caller.f_code is BACKWARD_CALL
        return by_engine and type(torch._C._current_autograd_node()).__name__ in self._nodes


def in_place_twin(name: str) -> InPlace | None:
    return InPlace(*_FILLS[name]) if name in _FILLS else None
