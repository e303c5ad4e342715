import gzip
import json
from collections import Counter, defaultdict

import pytest

from streamprof import Collector, ops, replay
from streamprof.events import TensorProduce, TensorRelease, TensorUse
from streamprof.readers.megengine import spool, timeline
from tests.support import check_reader, cli, expected, sample

SAMPLES = {"convnet": ".json.gz", "convnet_host": ".json", "convnet_dtr": ".json"}
WORKER, INTERPRETER, DEVICE = 1, 0, 2


def real(name):
    return sample(f"megengine/{name}.chrome_timeline{SAMPLES[name]}")


def lifetimes(path):
    """Each id's produces with their ends, and the most tensors alive at once."""
    found, alive, collector = defaultdict(list), [0], Collector()

    def produced(event):
        found[event.id].append([event, None])
        alive.append(alive[-1] + 1)

    def released(event):
        found[event.id][-1][1] = event.t
        alive.append(alive[-1] - 1)

    collector.on(TensorProduce, produced)
    collector.on(TensorRelease, released)
    replay(path, collector)
    return found, max(alive)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_real_timeline_has_the_expected_peak(name, tmp_path):
    derived = expected(f"megengine/{name}.chrome_timeline")["derived"]
    snapshot = check_reader(real(name), tmp_path)
    assert snapshot["source"] == "megengine-timeline"
    (device,) = snapshot["devices"].values()
    peak = derived["peak_sum_of_elements_x_itemsize"]
    assert (device["peak"]["bytes"], device["peak"]["t"]) == (peak["bytes"], peak["at_ns"])
    assert Counter(snapshot["anomalies"]) == Counter(
        undescribed_tensor=derived["tensors_never_described"]
    )


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("batch", [1, spool.BATCH_EVENTS])
def test_lifetimes_equal_those_of_the_picture_of_the_same_recording(name, batch, monkeypatch):
    monkeypatch.setattr(spool, "BATCH_EVENTS", batch)
    answers = expected(f"megengine/{name}.chrome_timeline")
    found, most = lifetimes(real(name))
    assert most == answers["max_alive_tensors"]
    assert len(found) == answers["derived"]["tensor_count"]
    assert sum(map(len, found.values())) == answers["derived"]["lifetime_count"]
    for tensor in answers["tensors"]:
        if tensor["timeline_id"] is not None:
            event, end = found[tensor["timeline_id"]][-1]
            assert (event.name or "", event.dtype) == (tensor["name"], tensor["dtype"])
            assert list(event.shape) == tensor["shape"]
            if answers["svg_times_are_timeline_times"]:
                assert (event.t, end) == (tensor["produced_ns"], tensor["erased_ns"])


def test_operator_times_equal_the_sums_of_the_files_spans():
    events = json.loads(gzip.decompress(real("convnet").read_bytes()))["traceEvents"]
    stacks, times, counts = defaultdict(list), Counter(), Counter()
    for event in events:
        if event["ph"] == "B":
            stacks[event["tid"]].append(event["ts"])
        elif event["ph"] == "E":
            start = stacks[event["tid"]].pop()
            if event.get("args", {}).get("__name__") == event["name"]:
                key = "device" if "cat" in event else "host", event["name"]
                times[key] += (event["ts"] - start) / 1e6
                counts[key] += 1
    table = ops(real("convnet"))
    rows = {(side, row.name): row for side in ("host", "device") for row in getattr(table, side)}
    assert {key: row.count for key, row in rows.items()} == counts
    assert {key: row.time for key, row in rows.items()} == pytest.approx(times, abs=1e-12)


class Story:
    """Writes a timeline as MegEngine does; each event takes a microsecond."""

    def __init__(self):
        self.events, self.alive = [], 0

    def add(self, ph, name, tid=WORKER, **fields):
        self.events.append({"name": name, "ph": ph, "tid": tid, "ts": len(self.events)} | fields)

    def link(self, tensor_id, change, ph="t"):
        self.alive += change
        self.add("C", "nr_alive_tensor", args={"value": float(self.alive)})
        self.add(ph, "77", cat="TensorLink", id=tensor_id)

    def tensor_span(self, kind, tensor_id, elements, dtype="Float32", change=0, ph="t"):
        name = f"{kind} {tensor_id}"
        self.add("B", name)
        if change:
            self.link(tensor_id, change, ph)
        device = 'CompNode("gpu0:1" from "xpux:1")'
        shape = {"shape": f"{{{elements}}}", "dtype": dtype, "nr_elements": elements}
        self.add(
            "E", name, args={"id": tensor_id, "name": f"t{tensor_id}", "device": device} | shape
        )

    def operator(self, name, source, result, ph="s"):
        self.add("B", name)
        self.add("t", "77", cat="OpDispatch", id=5)
        self.tensor_span("Input", *source)
        self.add("s", "77", cat="KernelLaunch", id=6)
        self.add("B", name, DEVICE, cat="Kernel", ts=500)
        self.add("E", name, DEVICE, cat="Kernel", ts=540)
        self.tensor_span("Output", *result, change=1, ph=ph)
        self.add("E", name, args={"__id__": 5, "__name__": name, "mode": name})

    def write(self, folder):
        (folder / "timeline").write_text(json.dumps({"traceEvents": self.events}))
        return folder / "timeline"


@pytest.fixture
def story():
    """An old weight, and an activation that is evicted and recomputed beside a larger tensor."""
    story = Story()
    story.add("B", "StartProfile")
    story.link(1, +1, "s")
    story.add("E", "StartProfile")
    story.add("B", "RELU")  # a scope with an operator's name
    story.operator("RELU", (1, 10), (2, 100))
    story.add("E", "RELU")
    story.add("B", "copy", DEVICE, ts=9000)
    story.add("E", "copy", DEVICE, ts=9001)
    story.tensor_span("Drop", 2, 100, change=-1)
    story.tensor_span("Put", 3, 1000, "QuantizedS4", change=1, ph="s")
    story.operator("RELU", (1, 10), (2, 100), ph="t")
    return story


def test_late_descriptions_scopes_and_recomputation_make_the_peak(story, tmp_path):
    path = story.write(tmp_path)
    check_reader(path, tmp_path)
    snapshot = replay(path)
    peak = snapshot.devices["gpu0"].peak
    assert [(t.name, t.size, t.op, t.preexisting) for t in peak.tensors] == [
        ("t3", 500, None, False),
        ("t2", 400, "RELU", False),
        ("t1", 40, None, True),
    ]
    assert {scope.scope for scope in snapshot.devices["gpu0"].scopes} == {"", "RELU"}
    assert snapshot.t == (len(story.events) - 1) * 1000  # the device's clock does not move ours
    assert snapshot.notes[-1] == "Evicted tensors were recomputed 1 time."
    assert (snapshot.anomalies, snapshot.devices["gpu0"].steps) == ({}, [])


def test_an_operator_has_its_times_operands_and_bytes(story, tmp_path):
    path = story.write(tmp_path)
    table = ops(path, where=lambda call: call.params == {"mode": "RELU"}, input_dtype="Float32")
    (host,), (device,) = table.host, table.device
    assert (host.count, host.time, device.time) == pytest.approx((2, 22e-6, 80e-6))
    assert (host.in_shapes, host.out_shapes, host.memory) == (((10,),), ((100,),), 880)
    assert (host.allocated_bytes, host.held_at_peak_bytes) == (800, 400)
    assert ops(path, time="kern").host[0].time == pytest.approx(8e-6)


def test_an_operator_uses_its_inputs_and_outputs(story, tmp_path):
    used, collector = [], Collector()
    collector.on(TensorUse, lambda event: used.append(event.ids))
    replay(story.write(tmp_path), collector)
    assert used == [(1, 2), (1, 2)]


@pytest.mark.parametrize("spelling", [float, str])
def test_ids_may_be_written_as_other_json_writers_write_them(story, tmp_path, spelling):
    for event in story.events:
        if "id" in event.get("args", {}):
            event["args"]["id"] = spelling(event["args"]["id"])
    assert replay(story.write(tmp_path)).devices["gpu0"].peak.bytes == 940


def test_step_marks_become_steps(story, tmp_path):
    story.add("i", "StopStep")
    story.tensor_span("Put", 4, 15, change=1, ph="s")
    story.add("i", "StopStep")
    steps = replay(story.write(tmp_path)).devices["gpu0"].steps
    assert [(row.step, row.peak_bytes) for row in steps] == [(0, 940), (1, 1000)]


def test_a_tensor_that_is_never_described_is_counted(story, tmp_path):
    story.link(9, +1, "s")
    snapshot = replay(story.write(tmp_path))
    assert (snapshot.anomalies, list(snapshot.devices)) == ({"undescribed_tensor": 1}, ["gpu0"])


def test_a_cut_timeline_gives_what_came_before(story, tmp_path):
    path = story.write(tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    snapshot = replay(path)
    assert (snapshot.complete, snapshot.devices["gpu0"].peak.bytes) == (False, 940)


def test_without_the_counter_only_operators_can_be_read(story, tmp_path):
    story.events = [event for event in story.events if event["ph"] != "C"]
    path = story.write(tmp_path)
    assert "MegEngine 1.6 or later" in cli("replay", path).error
    assert [(row.name, row.count) for row in ops(path).host] == [("RELU", 2)]


@pytest.mark.parametrize("junk", [None, -1, 1e300, "x", [], {"id": [], "value": "x", "shape": 3}])
def test_junk_in_any_field_is_survived(story, tmp_path, junk):
    whole = story.events
    for key in ("ph", "name", "cat", "tid", "ts", "id", "args"):
        story.events = [e | {key: junk} if n % 4 == 3 else e for n, e in enumerate(whole)]
        assert cli("ops", story.write(tmp_path), "--json").json["calls"] <= 2


def test_a_profiler_trace_that_only_mentions_megengines_words_is_not_taken():
    event = {"ph": "X", "cat": "user_annotation", "name": "TensorLink"}
    assert not timeline.recognise(json.dumps({"traceEvents": [event]}).encode())
