"""Writes small traces in the PyTorch profiler's format, and reads them back."""

import json
from collections import defaultdict

from streamprof import Collector
from streamprof.events import Operator
from streamprof.readers import torch_trace
from streamprof.readers.io.source import ReadOptions, Source


def span(name, ts, dur, tid=1, cat="cpu_op", **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def annotation(name, ts, dur, tid=1):
    return span(name, ts, dur, tid, "user_annotation")


def memory(ts, size, addr=None, total=None, reserved=None, tid=1, device=(1, 0), name="[memory]"):
    args = {"Bytes": size, "Addr": addr, "Total Allocated": total, "Total Reserved": reserved}
    args |= {"Device Type": device[0], "Device Id": device[1]}
    args = {key: value for key, value in args.items() if value is not None}
    return {
        "ph": "i",
        "cat": "cpu_instant_event",
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": ts,
        "args": args,
    }


def trace_bytes(events, **keys):
    return json.dumps({"schemaVersion": 1, "traceEvents": events, **keys}).encode()


def read(trace, **options):
    """The events of a trace, given as bytes or as a list of its JSON events."""
    data = trace if isinstance(trace, bytes) else trace_bytes(trace)
    source = Source("trace.json", iter([data[i : i + 2**18] for i in range(0, len(data), 2**18)]))
    source.fill_head()
    assert torch_trace.recognise(source.head)
    return [event for batch in torch_trace.read(source, ReadOptions(**options)) for event in batch]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def snapshot(events):
    collector = Collector()
    collector.feed_batch(events)
    return collector.snapshot()


def sums_by_name(events):
    """Count, time, self time, net bytes and self net bytes: the columns of `key_averages()`."""
    rows = defaultdict(list)
    for call in only(Operator, events):
        bytes_ = (call.net_bytes or 0, call.self_net_bytes or 0)
        rows[call.name].append((1, call.host_ns, call.self_host_ns, *bytes_))
    return {name: tuple(map(sum, zip(*calls, strict=True))) for name, calls in rows.items()}
