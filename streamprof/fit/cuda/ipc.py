"""Refuses to send a GPU's tensor to another process, whose memory would go uncounted."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from streamprof.fit import diagnostics


def _reduce(tensor: torch.Tensor) -> Any:
    if tensor.is_cuda:
        why = "that process is not followed. Send it a copy on the CPU, or give fit its part alone"
        diagnostics.refuse("sending a CUDA tensor to another process", why)
    return reduce_tensor(tensor)


def install() -> None:
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce)
