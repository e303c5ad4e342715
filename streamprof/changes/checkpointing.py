"""Keeps only each block's output, and runs the block again just before its backward pass."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from streamprof.changes.engine.change import (
    Change,
    Code,
    Estimate,
    Job,
    Script,
    trains,
)
from streamprof.predict.whatif.blocks import Blocks, ways_to_divide
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    PassTensor,
    PassTensors,
    Recorded,
    total,
)
from streamprof.predict.whatif.model_calls import model_calls
from streamprof.predict.whatif.runs import has_batch_statistics
from streamprof.snapshot.scope_tree import fold_index

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

# transformers has renamed its switch. Versions 4 and 5 all take the old name, so a line for an
# unknown version has that. Version 4 is reentrant by default, which fails on frozen embeddings.
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")

SWITCH = Code('$owner.$switch({"use_reentrant": False})')
IN_TRAINER = Code(
    "TrainingArguments(gradient_checkpointing=True, "
    'gradient_checkpointing_kwargs={"use_reentrant": False})'
    "  # newer transformers prefer activation_checkpointing; if you set that, make it True"
)
ONE_BLOCK = Code("x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)")
SEGMENTS = Code(
    "x = torch.utils.checkpoint.checkpoint_sequential(layers, $segments, x, use_reentrant=False)"
)
ALL_BLOCKS = Code(
    "for b in $blocks: b.forward = functools.partial("
    "torch.utils.checkpoint.checkpoint, b.forward, use_reentrant=False)"
)


class Checkpointing(Change):
    name = "checkpointing"
    what = "checkpoint the repeated blocks"
    trainer_setting = ("gradient_checkpointing", True)
    effort = 2
    needs_backward = True

    def line(self, own: Code, under_trainer: bool) -> str:
        return str(IN_TRAINER if under_trainer else own)

    def on_trainer(self, arguments: Any) -> None:
        super().on_trainer(arguments)
        arguments.activation_checkpointing = True  # where it is known, it overrides the old name

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        outermost = recorded.is_transformers_model
        if not is_switched_on(recorded, job) and (found := checkpoint_blocks(recorded, outermost)):
            yield found

    def meet(self, script: Script, model: Module, inputs: list[Tensor]) -> None:
        if not trains(model):
            return
        if (module := _with_switch(model)) is not None:
            path = next(name for name, each in model.named_modules() if each is module)
            owner = f"model.get_submodule({path!r})" if path else "model"
            script.offers[self.name] = SWITCH.filled(owner=owner, switch=_switch_of(module))
        elif groups := dict(_repeated_blocks(model, "model")):
            listing = ", ".join(f"*{name}" for name in groups)
            blocks = next(iter(groups)) if len(groups) == 1 else f"({listing})"
            script.offers.setdefault(self.name, ALL_BLOCKS.filled(blocks=blocks))

    def applies(self, script: Script) -> bool:
        return script.most_passes > 0 and not script.has_checkpoints

    def on_model(self, script: Script, model: Module) -> None:
        from torch.utils.checkpoint import checkpoint

        if not trains(model):
            return
        if (module := _with_switch(model)) is not None:
            getattr(module, _switch_of(module))({"use_reentrant": False})
            return
        for _, group in _repeated_blocks(model, "model"):
            for block in group:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def is_switched_on(recorded: Recorded, job: Job) -> bool:
    """Whether most of what is saved comes from modules whose checkpointing is idle."""
    prefixes = tuple(f"/{scope}/" for scope in job.idle_checkpoints)
    saved = [tensor for tensor in recorded.forward if tensor.end > recorded.turn]
    scopes = {tensor.scope for tensor in saved}
    idle = {scope for scope in scopes if any(prefix in f"/{scope}/" for prefix in prefixes)}
    # A model's own name is not in the scopes of its parts.
    for call in model_calls(recorded) if job.idle_checkpoints else ():
        own = {tensor.scope for tensor in call.made}
        if any(scope[:1].isupper() and "/" not in scope for scope in own & {*job.idle_checkpoints}):
            idle |= own
    return 2 * total(tensor for tensor in saved if tensor.scope in idle) > total(saved)


def checkpoint_blocks(
    recorded: Recorded, outermost: bool, idle: Collection[str] = ()
) -> Estimate | None:
    """`idle` are the scopes of the modules that have a switch of their own."""
    ways = ways_to_divide(recorded) if recorded.trains else []
    done = [tensor.start for tensor in recorded.forward if recorded.is_recomputed(tensor)]
    if done and recorded.is_transformers_model:
        return None
    ways = [way for way in ways if not _covers(way, done)]
    if not ways:
        return None
    if outermost:  # as a model's own switch does
        families = {name for name, n in Counter(map(fold_index, idle)).items() if n > 1}
        ways = sorted(ways, key=lambda way: families.isdisjoint(way.name.split(", ")))[:1]
    best = min(
        ways, key=lambda way: recorded.peak(_checkpointed(way, recorded, recorded.lifetimes))
    )
    what = f"checkpoint the {len(best.spans)} blocks {best.name}"
    code = ONE_BLOCK
    if best.segments:
        what = f"checkpoint the layers {best.name} in {best.segments} segments"
        code = SEGMENTS.filled(segments=best.segments)
    elif recorded.is_transformers_model:
        new, old = _SWITCHES
        code = SWITCH.filled(owner="model", switch=old).noting(
            f"newer transformers prefer {new}; if it has neither, checkpoint() each block"
        )
    if has_batch_statistics(recorded):
        what += " (batch norm then updates its running statistics twice)"
    return Estimate(partial(_in_any_pass, best.name, best.segments), what, code)


def _covers(blocks: Blocks, births: list[float]) -> bool:
    """Whether most of the blocks have one of those births, which are in order."""
    spans = blocks.spans
    return 2 * sum(bisect_left(births, a) < bisect_right(births, b) for a, b in spans) > len(spans)


def _with_switch(model: Module) -> Any:
    """The outermost module that checkpoints itself on request, as those of transformers do."""
    able = (m for m in model.modules() if getattr(m, "supports_gradient_checkpointing", False))
    return next(able, None)


def _switch_of(module: Module) -> str:
    new, old = _SWITCHES
    return new if hasattr(module, new) else old


def _repeated_blocks(module: Module, name: str) -> Iterator[tuple[str, list[Module]]]:
    """The outermost runs of compound modules of one class, each with the code that names it."""
    from torch.nn import ModuleList, Sequential

    children = list(module.children())
    if isinstance(module, ModuleList | Sequential):
        for kind in dict.fromkeys(map(type, children)):
            found = [n for n, child in enumerate(children) if type(child) is kind]
            first, last = found[0], found[-1] + 1
            is_block = kind is not ModuleList and next(children[first].children(), None) is not None
            if is_block and 1 < len(found) == last - first:
                whole = len(found) == len(children)
                yield (name if whole else f"{name}[{first}:{last}]"), children[first:last]
                return
    for key, child in module.named_children():
        path = f"{name}[{key}]" if key.isdecimal() else f"{name}.{key}"
        yield from _repeated_blocks(child, path)


def _in_any_pass(
    name: str, segments: int | None, recorded: Recorded, lifetimes: PassTensors
) -> PassTensors:
    for way in ways_to_divide(recorded) if recorded.trains else ():
        if way.segments == segments and set(way.name.split(", ")) == set(name.split(", ")):
            return _checkpointed(way, recorded, lifetimes)
    return lifetimes


def _checkpointed(blocks: Blocks, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    forward = sorted(filter(recorded.is_forward, lifetimes), key=lambda tensor: tensor.start)
    starts = [tensor.start for tensor in forward]
    frees = sorted(tensor.end for tensor in forward if tensor.end > recorded.turn)
    replaced: dict[PassTensor, PassTensors] = {}
    output = None
    for first, last in blocks.spans:
        inside = forward[bisect_left(starts, first) : bisect_right(starts, last)]
        given, output = output, _output(inside, last)
        saved = [tensor for tensor in inside if tensor.end > recorded.turn and tensor is not output]
        in_backward = [tensor.end for tensor in saved if tensor.end <= recorded.backward_end]
        for tensor in saved:
            # Whatever the program itself keeps past the backward pass stays.
            if tensor in replaced or (in_backward and tensor.end > recorded.backward_end):
                continue
            until = recorded.turn if recorded.is_cast_weight(tensor) else last + MOMENT
            replaced[tensor] = [tensor.during(tensor.start, until)]
        if not in_backward:  # the recording ends before it
            continue
        earlier = bisect_left(frees, min(in_backward))
        again = frees[earlier - 1] if earlier else recorded.turn
        for tensor in inside:
            if tensor is not output and tensor.end <= recorded.backward_end:
                replaced.setdefault(tensor, [tensor]).append(
                    _rerun(tensor, first, last, again, recorded)
                )
        if given is not None and first < given.end < max(in_backward):  # else a sum took its place
            replaced[given] = [given.during(given.start, max(in_backward))]
    return [each for tensor in lifetimes for each in replaced.get(tensor, (tensor,))]


def _output(inside: PassTensors, last: float) -> PassTensor | None:
    """The largest result of the last call whose results leave the block."""
    leaving = [tensor for tensor in inside if tensor.end > last + MOMENT]
    calls = [(tensor.event.op, tensor.event.stack, tensor.scope) for tensor in leaving[-5:]]
    results = [e for e, call in zip(leaving[-5:], calls, strict=True) if call == calls[-1]]
    return max(reversed(results), key=lambda tensor: tensor.size, default=None)


def _rerun(
    tensor: PassTensor, first: float, last: float, again: float, recorded: Recorded
) -> PassTensor:
    """The block's own order, squeezed in between the free at `again` and the next birth."""

    def squeezed(time: float) -> float:
        return again + (min(time, last + 1) - first + 1) / (last - first + 3) * MOMENT

    end = tensor.end if tensor.end > recorded.turn else squeezed(tensor.end)
    return tensor.during(squeezed(tensor.start), end)
