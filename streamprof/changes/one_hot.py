"""A cross-entropy that is written out, with a target for every class of every row."""

from __future__ import annotations

from collections.abc import Iterator

from streamprof.base.units import format_size, plural
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import computed, elements, operator

_FILLS = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "one_hot")
_PRODUCTS = ("mm", "addmm", "bmm", "convolution")


class OneHot(Change):
    name = "one_hot"
    what = "give the loss the classes' indices in place of one-hot targets"
    code = Code(
        "loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)"
        "  # if a row has one class, in dimension 1; for mixed labels, weigh one loss for each"
    )
    effort = 1
    excludes = ("chunked_loss",)

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if dense := _dense(recorded, recorded.lifetimes):
            first = next(tensor for tensor in dense if operator(tensor) in _FILLS)
            why = (
                f"The targets are written out as {list(first.event.shape or ())} "
                f"({format_size(first.size)}), and the loss makes "
                f"{plural(len(dense), 'tensor')} of the logits' size from them."
            )
            yield Estimate(_with_indices, why=why, line=recorded.line(first))


def _dense(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """After the model's last product, a filled tensor is multiplied with the log-probabilities."""
    made = computed(recorded, lifetimes)
    scores = max((e for e in made if operator(e) == "_log_softmax"), key=elements, default=None)
    if scores is None or any("nll_loss" in name for name in recorded.handling(scores).readers):
        return []  # with indices already; any one-hot targets are for another term, such as Dice
    heads = (e.start for e in made if operator(e) in _PRODUCTS and e.start < scores.start)
    head = max(heads, default=scores.start)
    end = min((e.start for e in made if operator(e) in _PRODUCTS and e.start > head), default=None)
    after = (tensor for tensor in made if head < tensor.start < (end or recorded.turn))
    alike = [
        tensor for tensor in after if elements(tensor) == elements(scores) and tensor is not scores
    ]
    fill = next((tensor for tensor in alike if operator(tensor) in _FILLS), None)
    if fill and _has_several_classes(recorded, fill):
        return []
    if fill is None:
        dense = _made_beforehand(recorded, scores)
        dense += (e for e in alike if dense and e.start > scores.start)
    else:
        dense = [tensor for tensor in alike if tensor.start >= fill.start]
    return dense if any(operator(e) == "mul" and e.start > scores.start for e in dense) else []


def _has_several_classes(recorded: Recorded, fill: PassTensor) -> bool:
    """The indices that are scattered into it are more than one for each row."""
    shape = fill.event.shape or ()
    indices = (e for e in recorded.lifetimes if e.event.dtype == "int64" and e is not fill)
    near = [e for e in indices if fill.start <= (e.last_use or 0) <= fill.start + 1]
    is_scattered = "scatter_" in recorded.handling(fill).writers and bool(near)
    return is_scattered and not any(elements(e) * n == elements(fill) for e in near for n in shape)


def _made_beforehand(recorded: Recorded, scores: PassTensor) -> PassTensors:
    """Targets from before the model's call. Their line shows again for the next step."""
    alike = [e for e in recorded.lifetimes if elements(e) == elements(scores) and not e.scope]
    alike = [tensor for tensor in alike if tensor.role in ("", "activation")]
    stacks = {e.event.stack for e in alike if e.start <= recorded.first < scores.start < e.end}
    own = [tensor for tensor in alike if tensor.event.stack in stacks]
    fills = (e for e in own if operator(e) in _FILLS)
    is_marked = any({"scatter_", "index_put_"} & recorded.handling(e).writers for e in fills)
    return own if is_marked else []


def _with_indices(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """The log-probabilities and their two gradients stay. So does no target of the pass before."""
    dense = {(e.event.stack, operator(e), e.event.shape) for e in _dense(recorded, lifetimes)}
    return [
        tensor
        for tensor in lifetimes
        if tensor.role == "temporary"
        or (tensor.event.stack, operator(tensor), tensor.event.shape) not in dense
    ]
