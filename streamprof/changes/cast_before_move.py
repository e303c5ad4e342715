"""The weights are made narrow on the host, so that the wide ones never reach the device."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streamprof.base.units import format_size
from streamprof.changes.bf16_weights import NARROW, cast_at_each_move
from streamprof.changes.engine.change import Change, Code, Estimate, Job, Script
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    total,
)
from streamprof.predict.whatif.runs import operator

if TYPE_CHECKING:
    from torch.nn import Module

MAKE_NARROW = Code(
    "torch.set_default_dtype(torch.$dtype); model = make(); torch.set_default_dtype(torch.float32)"
    "  # or from_pretrained(name, dtype=torch.$dtype), or cast each tensor as soon as it is read"
)


class CastBeforeMove(Change):
    name = "cast_before_move"
    what = "cast the weights before they move to the device"
    why = "The weights move to the device in float32, and are only cast there."
    code = Code("model.to(torch.$dtype).to(device)  # in this order")
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        cast, wide = recorded.peak_birth, _wide(recorded)
        if cast is None or not wide:
            return
        size, line = f"In float32 they take {format_size(total(wide))}.", recorded.line(cast)
        if job.on_accelerator and all(operator(tensor) == "_to_copy" for tensor in wide):
            code = self.code.filled(dtype=cast.event.dtype)
            yield Estimate(_cast_first, code=code, why=f"{self.why} {size}", line=line)
        else:
            yield Estimate(
                _cast_first,
                f"make the weights in {cast.event.dtype} from the start",
                MAKE_NARROW.filled(dtype=cast.event.dtype),
                why=f"The weights are made in float32, and are only cast afterwards. {size}",
                line=line,
            )

    def watch(self, script: Script) -> None:
        """A rerun casts whatever moves, so all that moved wide must have been cast later."""
        from torch.nn import Module

        wide: weakref.WeakSet[Module] = weakref.WeakSet()

        @script.around(Module, "to", "cuda", "half", "bfloat16")
        def seen(original: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
            before = _kind_of_weights(module)
            result = original(module, *args, **kwargs)
            is_on_gpu, dtype = _kind_of_weights(module)
            if is_on_gpu and dtype == "float32":
                wide.add(module)
            elif before == (True, "float32") and dtype in NARROW:
                wide.difference_update(module.modules())
                script.offers[self.name] = self.code.filled(dtype=dtype)
            (script.ruled_out.add if wide else script.ruled_out.discard)(self.name)
            return result

    def before_script(self, script: Script) -> None:
        cast_at_each_move(script)


def _kind_of_weights(module: Module) -> tuple[bool, str]:
    first = next(module.parameters(), None)
    return (
        (False, "") if first is None else (first.is_cuda, str(first.dtype).removeprefix("torch."))
    )


def _is_cast(tensor: PassTensor) -> bool:
    return operator(tensor) == "_to_copy" and tensor.event.dtype in NARROW and not tensor.scope


def _cast_of(wide: PassTensor) -> float:
    """The birth that is its last use. A module drops it then, but a dictionary may not."""
    return wide.last_use or wide.end - MOMENT


def _wide(recorded: Recorded) -> PassTensors:
    """The peak is the cast of one of the first weights, and the others wait for theirs."""
    moment, cast = recorded.peak_moment, recorded.peak_birth
    has_only_the_peak = recorded.last == recorded.first + 1
    if cast is None or not _is_cast(cast) or (cast.phase and not has_only_the_peak):
        return []
    casts = {e.start for e in recorded.lifetimes if _is_cast(e)}
    # Otherwise their casts are unknown.
    is_whole = not has_only_the_peak and (recorded.last > moment or recorded.has_uses)
    wide = [
        e
        for e in recorded.lifetimes
        if e.event.dtype == "float32"
        and operator(e) != "cat"  # of shards, which are float32 for a reason
        and e.start < moment < e.end
        and (_cast_of(e) in casts if is_whole else operator(e) == "_to_copy")
    ]
    return wide if len(wide) > 1 and cast.event.shape in {e.event.shape for e in wide} else []


def _cast_first(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """Each weight is narrow from its birth, and no cast follows."""
    if not (wide := _wide(recorded)):
        return lifetimes
    starts, moment = {tensor.start for tensor in wide}, recorded.peak_moment
    casts = {moment, *(_cast_of(tensor) for tensor in wide)}
    earlier = {e.start + MOMENT for e in recorded.lifetimes if _is_cast(e) and e.start < moment}
    return [
        e.scaled(1 / 2).during(e.start, NEVER) if e.start in starts else e
        for e in (each.scaled(1 / 2) if each.end in earlier else each for each in lifetimes)
        if e.start not in casts
    ]
