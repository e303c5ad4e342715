"""`retain_graph=True` on a backward pass after which nothing goes through that graph again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import MOMENT, PassTensor, PassTensors, Recorded, total

_FEWEST_SAVED = 3


class ReleaseGraph(Change):
    name = "release_graph"
    what = "drop retain_graph=True from that backward pass"
    code = Code("loss.backward()  # without retain_graph=True")
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        lines = [line for line, is_needed in job.retained_graphs.items() if not is_needed]
        if not (lines and recorded.has_uses):
            return
        moment = recorded.peak_moment
        if idle := [e for e in _retained(recorded) if (e.last_use or 0) < moment < e.end]:
            why = (
                f"retain_graph=True keeps {format_size(total(idle))} of saved tensors, but no "
                "later backward pass goes through that graph."
            )
            # After a failure, the backward pass that needs it might still have come.
            yield Estimate(_released, why=why, line=lines[-1], always=not job.has_failure)


def _retained(recorded: Recorded) -> PassTensors:
    """They go together, with their graph, and were last read after the last of them was made."""
    graphs: dict[tuple[float, bool], PassTensors] = defaultdict(list)
    for tensor in recorded.lifetimes:
        is_inside = tensor.role == "activation" and tensor.scope
        if is_inside and tensor.last_use and tensor.end > tensor.last_use + 1:
            graphs[tensor.end, tensor.start > recorded.first].append(tensor)
    found: PassTensors = []
    for graph in graphs.values():
        whole = max(tensor.start for tensor in graph)
        saved = [tensor for tensor in graph if _is_read_in_backward(recorded, tensor, whole)]
        found += saved if len(saved) >= _FEWEST_SAVED else []
    return found


def _is_read_in_backward(recorded: Recorded, tensor: PassTensor, whole: float) -> bool:
    used = tensor.last_use or 0
    return whole < used <= recorded.first or recorded.turn < used <= recorded.backward_end


def _released(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    ends = {tensor.start: (tensor.last_use or 0) + MOMENT for tensor in _retained(recorded)}
    after = (e.during(e.start, min(e.end, ends.get(e.start, e.end))) for e in lifetimes)
    return [tensor for tensor in after if tensor.end > recorded.first + MOMENT]
