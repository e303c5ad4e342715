"""Each `count_*` program runs unrecorded and recorded, for the same real peak and the same bits."""

import gc
import hashlib
import itertools
import runpy
import sys
import threading
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest

from streamprof.recording import record
from tests.recording.recorded import nn, records_of, torch
from tests.support import ROOT

PROGRAMS = ROOT / "tests" / "data" / "cases" / "programs"


class Outcome(NamedTuple):
    peak: int
    threads: int  # that allocated
    results: list[bytes]


@contextmanager
def allocations_into(events):
    """Of this thread. Unlike `torch.profiler`, the legacy one can run on several at once."""
    config = torch.autograd.profiler_legacy.profile(profile_memory=True).config()
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield
    finally:
        found = itertools.chain(*torch.autograd._disable_profiler_legacy())
        events.extend(event for event in found if event.kind() == "memory_alloc")


def results_in(variables):
    for value in variables.values():
        if isinstance(value, nn.Module):
            yield from results_in(dict(value.named_parameters()))
        elif isinstance(value, torch.Tensor):
            yield value
            if value.is_leaf and value.grad is not None:
                yield value.grad
    if compiled := variables.get("attention_received"):  # whose program keeps no result
        yield compiled(torch.randn(2048))


def run(name):
    torch._dynamo.reset()
    gc.collect()
    events = []
    with (
        patch.object(sys, "argv", [name]),
        patch.object(threading.Thread, "run", allocations_into(events)(threading.Thread.run)),
        # Or the second run would load the code that the first has generated.
        pytest.importorskip("torch._inductor.config").patch(fx_graph_cache=False),
        allocations_into(events),
    ):
        results = list(results_in(runpy.run_path(str(PROGRAMS / f"count_{name}.py"))))
    in_order = sorted(events, key=events[0].cpu_elapsed_us)
    return Outcome(
        max(itertools.accumulate(event.cpu_memory_usage() for event in in_order)),
        len({event.thread_id() for event in events}),
        [hashlib.sha256(result.detach().contiguous().numpy()).digest() for result in results],
    )


unrecorded = cache(run)


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(
    ("name", "threads"),
    [
        ("other_thread", 2),
        ("compiled_buffers", 1),
        ("gather_backward", 1),
        ("backward_temporaries", 1),
        ("scaler_skips", 1),
        ("optimizer_in_backward", 1),
    ],
)
def test_the_allocators_peak_and_the_results_stay_the_same(name, threads, light, tmp_path):
    expected = unrecorded(name)
    with record(path := tmp_path / "run.jsonl", light=light):
        recorded = run(name)
    assert any("op" in tensor for tensor in records_of(path, "produce"))
    assert recorded.threads == expected.threads == threads
    assert recorded.peak == pytest.approx(expected.peak, rel=0.01)
    assert recorded.results == expected.results != []
