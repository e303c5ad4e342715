"""Narrows a replay to one step: its peak is the peak, and its end is the end."""

from collections.abc import Iterator

from streamprof.base.errors import InputError
from streamprof.events import Event, Note, Step
from streamprof.ledger.collector import Collector
from streamprof.readers import Batches


def no_such_step(number: int, lowest: int | None, highest: int | None) -> InputError:
    if lowest is None:
        return InputError(f"there is no step {number}: the input marks no steps; leave out --step")
    return InputError(
        f"there is no step {number}; the input's steps run from {lowest} to {highest}"
    )


def up_to_end_of_step(batches: Batches, number: int, collector: Collector) -> Batches:
    """Of the first step with that number. `collector` must take each batch before the next."""
    extremes: list[int] = []
    has_begun = False
    for batch in batches:
        taken = 0
        for place, step in _steps(batch):
            if has_begun:
                collector.session.stopped_early = True
                yield batch[taken:place]
                return
            extremes = [min([step.step, *extremes]), max([step.step, *extremes])]
            if step.step == number:
                note = Note(f"Peaks are those of step {number}. Later steps were not read.")
                yield [*batch[: place + 1], note]
                taken, has_begun = place + 1, True
                collector.live.restart_peaks()
        yield batch[taken:]
    if not has_begun:
        raise no_such_step(number, min(extremes, default=None), max(extremes, default=None))


def _steps(batch: list[Event]) -> Iterator[tuple[int, Step]]:
    return ((place, event) for place, event in enumerate(batch) if type(event) is Step)
