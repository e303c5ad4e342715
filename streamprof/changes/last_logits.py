"""A language model's head runs on every position of a prompt, and only the last one is read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import KEEP_SHAPE, elements, operator

_FEWEST_POSITIONS = 8
_FEWEST_WORDS = 1000

BY_HAND = Code("logits = head(hidden[:, -1:])")
IN_TRANSFORMERS = Code("logits = model(tokens, logits_to_keep=1).logits")


class LastLogits(Change):
    name = "last_logits"
    what = "run the head on the last position only"
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment = recorded.peak_moment
        for chain, _ in _unread(recorded):
            whole = (*chain, *_gradients(recorded, chain[0]))
            if any(tensor.start <= moment < tensor.end for tensor in whole):
                size = format_size(recorded.peak(chain))
                yield Estimate(
                    partial(_of_one_position, chain[0].event.stack),
                    code=IN_TRANSFORMERS if recorded.is_transformers_model else BY_HAND,
                    why=f"The logits of all positions take {size}, and only those of the "
                    "last one are read.",
                    line=recorded.line(chain[0]),
                    always=True,
                )
                return


def _unread(recorded: Recorded) -> Iterator[tuple[PassTensors, int]]:
    """The logits and their casts or scalings, with the positions for each one that is read."""
    for logits in recorded.forward:
        words = (logits.event.shape or (0,))[-1]
        if operator(logits) not in ("mm", "addmm") or words < _FEWEST_WORDS or not logits.scope:
            continue
        chain = [logits]
        while chain[-1].is_used_once and (reader := recorded.at.get(chain[-1].last_use or 0)):
            is_copy = operator(reader) in KEEP_SHAPE and reader is not chain[-1]
            if not is_copy or elements(reader) != elements(logits):
                break
            chain.append(reader)
        handling = recorded.handling(chain[-1])
        positions = round(1 / (handling.most_read or 1))
        if handling.is_read_at_the_end and positions >= _FEWEST_POSITIONS:
            yield chain, positions


def _gradients(recorded: Recorded, logits: PassTensor) -> PassTensors:
    """The slice's gradient is filled up with zeros to the whole."""
    words = (logits.event.shape or ())[-1:]
    alike = (e for e in recorded.of("temporary") if elements(e) == elements(logits))
    return [tensor for tensor in alike if (tensor.event.shape or ())[-1:] == words]


def _of_one_position(stack: int | None, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    found = (each for each in _unread(recorded) if each[0][0].event.stack == stack)
    shares = {
        tensor.start: 1 / positions
        for chain, positions in found
        for tensor in (*chain, *_gradients(recorded, chain[0]))
    }
    return [e.scaled(shares[e.start]) if e.start in shares else e for e in lifetimes]
