"""The logits and the loss, worked out in checkpointed chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from streamprof.changes.engine.change import (
    Change,
    Code,
    Estimate,
    Job,
)
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    PassTensor,
    PassTensors,
    Recorded,
)
from streamprof.predict.whatif.runs import operator

CHUNKS = 8
_MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::linear")
_LOSSES = ("cross_entropy", "log_softmax")
PLAIN = Code(
    "loss = sum(torch.utils.checkpoint.checkpoint(lambda h, y: torch.nn.functional.cross_entropy("
    'head(h).float(), y, reduction="sum"), h, y, use_reentrant=False) for h, y in zip('
    f"hidden.flatten(0, -2).chunk({CHUNKS}), labels.flatten().chunk({CHUNKS}))) "
    "/ (labels != -100).sum()  # for a plain mean; pass on any other argument of your loss"
)
SHIFTED = Code(f"labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100); {PLAIN}")
OWN_LOSS = Code(
    "losses = torch.cat([torch.utils.checkpoint.checkpoint(lambda h, y: loss_of_rows(head(h), y), "
    f"h, y, use_reentrant=False) for h, y in zip(hidden.chunk({CHUNKS}), targets.chunk({CHUNKS}))])"
    "  # with a row for each position; mask and reduce these as before"
)


class ChunkedLoss(Change):
    name = "chunked_loss"
    what = f"work out logits and loss in {CHUNKS} chunks"
    effort = 3
    needs_backward = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        logits = _logits(recorded, recorded.lifetimes)
        if not logits:
            return
        callers = {frame.name for tensor in logits for frame in recorded.frames(tensor)}
        shifts = "ForCausalLMLoss" in callers  # which does so out of sight
        is_own = recorded.has_uses and not any("nll_loss" in operator(e) for e in recorded.forward)
        yield Estimate(_chunked, code=OWN_LOSS if is_own else SHIFTED if shifts else PLAIN)


def _logits(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """The head's result, with the loss's copies of it and their gradients."""
    stacks = {tensor.event.stack for tensor in recorded.forward}
    in_loss = {s for s in stacks if any(f.name in _LOSSES for f in recorded.stacks.frames(s))}
    anchors = [
        tensor
        for tensor in lifetimes
        if recorded.is_forward(tensor)
        and (tensor.event.op == "aten::_log_softmax" or tensor.event.stack in in_loss)
    ]
    if any(map(recorded.is_recomputed, anchors)):  # the program works in chunks already
        return []
    anchor = max(anchors, key=lambda tensor: tensor.size, default=None)
    if anchor is None or not recorded.trains:
        return []
    held = [
        tensor
        for tensor in lifetimes
        if tensor.role in ("activation", "temporary") and tensor.is_renewed
    ]
    shape = anchor.event.shape
    if not shape:
        alike = [tensor for tensor in held if tensor.size in (anchor.size, anchor.size // 2)]
        return alike if len(alike) <= 8 else []  # or the size is not the logits' alone
    if recorded.parameter_shapes and shape[-1] not in recorded.parameter_extents:
        return []  # these are no head's results, but such as the similarities within a batch
    alike = [
        tensor
        for tensor in held
        if tensor.event.shape
        and tensor.event.shape[-1] == shape[-1]
        and 0.8 <= math.prod(tensor.event.shape) / max(math.prod(shape), 1) <= 1.25
    ]
    products = [tensor for tensor in lifetimes if tensor.event.op in _MATRIX_PRODUCTS]
    heads = (e.start for e in alike if e.event.op in _MATRIX_PRODUCTS and e.start < anchor.start)
    head = max(heads, default=None)
    if head is None:
        return []
    end = min(
        (tensor.start for tensor in products if tensor.start > recorded.turn), default=math.inf
    )
    return [
        tensor for tensor in alike if head <= tensor.start < end or tensor.start <= recorded.first
    ]


def _chunked(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    logits = set(_logits(recorded, lifetimes))
    if not logits:
        return lifetimes
    result = [tensor for tensor in lifetimes if tensor not in logits]
    result += [tensor.scaled(1 / CHUNKS) for tensor in logits if tensor.start > recorded.first]
    done = max(tensor.start for tensor in logits)
    following = [e for e in lifetimes if done < e.start <= done + 3 and e.start > recorded.turn]
    weights = [e for e in following if e.event.shape in recorded.parameter_shapes]
    if weight := max(weights, key=lambda tensor: tensor.size, default=None):
        # The head's gradient is summed over the chunks.
        result.append(PassTensor(weight.size, recorded.turn, weight.start + MOMENT))
    return result
