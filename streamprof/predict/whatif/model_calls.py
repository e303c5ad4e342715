"""The calls of whole models in a pass, and the weights that each one reads."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from streamprof.events import Frame
from streamprof.events.frames import describe, is_user_frame
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded, once
from streamprof.predict.whatif.runs import calls


class ModelCall(NamedTuple):
    path: tuple[Frame, ...]  # down to the line that calls the model
    made: PassTensors

    @property
    def model(self) -> str:
        """The scope in which it begins tells one model from another."""
        return self.made[0].scope

    @property
    def line(self) -> str:
        return next(map(describe, filter(is_user_frame, reversed(self.path))), "")


@once
def model_calls(recorded: Recorded) -> list[ModelCall]:
    found: list[ModelCall] = []
    paths: dict[int | None, tuple[Frame, ...]] = {}
    for tensor in recorded.lifetimes:
        if tensor.scope and tensor.phase in ("forward", "evaluation"):
            if (stack := tensor.event.stack) not in paths:
                outside = takewhile(lambda frame: frame.name != "forward", calls(recorded, tensor))
                paths[stack] = tuple(outside)
            # Only its scope tells an `nn.Sequential` from another that the same line calls.
            is_plain = paths[stack] == calls(recorded, tensor)
            is_other = found and is_plain and _title(tensor) != _title(found[-1].made[-1])
            if not found or found[-1].path != paths[stack] or is_other:
                found.append(ModelCall(paths[stack], []))
            found[-1].made.append(tensor)
    return found


def _title(tensor: PassTensor) -> str:
    return tensor.scope.partition(".")[0] if tensor.scope.startswith("Sequential") else ""


def last_read_by(recorded: Recorded, among: list[ModelCall]) -> dict[str, PassTensors]:
    """By model, the weights whose last use in the whole run lies in one of these calls."""
    starts = [call.made[0].start for call in among]
    found: dict[str, PassTensors] = defaultdict(list)
    for weight in (*recorded.of("parameter"), *recorded.of("buffer")):
        place = bisect_right(starts, weight.last_use or 0) - 1
        if place >= 0 and (weight.last_use or 0) <= among[place].made[-1].start:
            found[among[place].model].append(weight)
    return found


def named_by(recorded: Recorded, call: ModelCall) -> PassTensors:
    """The weights of the modules that it runs. Of namesakes, those whose use ends first."""
    scopes = {tensor.scope.replace("/", ".") for tensor in call.made}
    modules = scopes | {scope.partition(".")[2] for scope in scopes}  # without the model's title
    found: dict[str, PassTensor] = {}
    for weight in sorted(recorded.of("parameter"), key=lambda each: each.last_use or 0):
        if weight.name.rpartition(".")[0] in modules:
            found.setdefault(weight.name, weight)
    return list(found.values())
