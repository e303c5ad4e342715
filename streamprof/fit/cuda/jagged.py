"""Attention on jagged nested tensors, where PyTorch asks its CUDA code which kernel can serve."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from streamprof.fit.fake.gpu import gpu
from streamprof.fit.patching import replace, returning, when_imported
from streamprof.recording.torch.compat import JAGGED_ATTENTION


def _can_use_flash(given: Any, debug: bool = False) -> bool:
    return (
        _can_fuse(given)
        and torch.backends.cuda.flash_sdp_enabled()
        and gpu.card.capability >= (8, 0)
        and given.query.dtype in (torch.float16, torch.bfloat16)
    )


def _can_use_efficient(given: Any, debug: bool = False) -> bool:
    return _can_fuse(given) and torch.backends.cuda.mem_efficient_sdp_enabled()


def _can_fuse(given: Any) -> bool:
    return given.query.is_cuda and given.attn_mask is None and given.query.dtype != torch.float64


def _patch(module: ModuleType) -> None:
    replace(
        module,
        can_use_flash_attention=_can_use_flash,
        can_use_efficient_attention=_can_use_efficient,
        can_use_cudnn_attention=returning(False),
    )


def install() -> None:
    when_imported(JAGGED_ATTENTION, _patch)
