"""The pickle reader: the standard unpickler's equal on data, and safe on everything else."""

import collections
import pickle
import random
import struct
import tracemalloc

import pytest

from streamprof import replay
from streamprof.base.errors import InputError
from streamprof.base.files import scratch_file
from streamprof.events import Frame
from streamprof.readers.torch_snapshot import memo
from streamprof.readers.torch_snapshot.rows import MISSING, NUMBERS, OBJECTS, Rows, RowStore
from streamprof.readers.torch_snapshot.unpickler import Unpickler
from tests.readers.torch_snapshot.snapshots import (
    WRITERS,
    entry,
    frame,
    free,
    generated,
    replayed,
    segment,
    snapshot,
    write,
)
from tests.support import cli


def load(data, block_bytes=2**18):
    """Our result with its rows spelled out, and the share of them that took the fast path."""
    with scratch_file() as memo_file, scratch_file() as row_file:
        slots, rows = memo.Memo(memo_file), RowStore(row_file)
        blocks = (data[at : at + block_bytes] for at in range(0, len(data), block_bytes))
        unpickler = Unpickler(blocks, slots, rows)

        def spelled_out(value):
            if isinstance(value, dict):
                return {key: spelled_out(item) for key, item in value.items()}
            if not isinstance(value, list | tuple):
                return value
            items = []
            for item in value:
                if isinstance(item, Rows):
                    items += [record(row) for table in rows.tables([item]) for row in table]
                else:
                    items.append(spelled_out(item))
            return items

        def record(row):
            fields = {key: int(row[key]) % 2**64 for key in NUMBERS if row[key] != MISSING}
            return fields | {
                key: spelled_out(slots.values[row[key]]) for key in OBJECTS if row[key]
            }

        return spelled_out(unpickler.load()), unpickler.fast_path.hits / max(rows.count, 1)


def as_we_keep_it(value):
    if isinstance(value, list | tuple):
        return [as_we_keep_it(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "filename" in value:
        return Frame(value["name"], value["filename"], value["line"])
    if "action" in value or "stage" in value:
        numbers = {key: value[key] % 2**64 for key in NUMBERS if key in value}
        return numbers | {key: as_we_keep_it(value[key]) for key in OBJECTS if key in value}
    return {key: as_we_keep_it(item) for key, item in value.items()}


@pytest.mark.parametrize("writer", WRITERS)
def test_generated_snapshots_are_read_as_the_standard_unpickler_reads_them(writer, monkeypatch):
    for seed in range(20):
        monkeypatch.setattr(memo, "SLOTS_IN_MEMORY", 64 if seed % 2 else 2**20)
        data = WRITERS[writer](generated(seed)[0])
        block_bytes = random.Random(seed).choice([7, 1000, 2**18])
        assert load(data, block_bytes)[0] == as_we_keep_it(pickle.loads(data)), seed


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", [1, 2])
def test_the_fast_path_learns_any_layout(writer, seed):
    data = WRITERS[writer](generated(seed, actions=1500)[0])
    ours, hit_rate = load(data)
    assert ours == as_we_keep_it(pickle.loads(data))
    assert hit_rate > 0.85


def with_own_texts(place):
    return place | {key: place[key].encode().decode() for key in ("name", "filename")}


REWRITES = {
    "as old files have it": lambda record: record,
    "frames first": lambda record: dict(reversed(record.items())),
    "own keys": lambda record: {key.encode().decode(): item for key, item in record.items()},
    "own texts": lambda record: record | {"frames": list(map(with_own_texts, record["frames"]))},
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_fast_path_takes_files_that_spell_out_every_frame(rewrite, protocol):
    stacks = ([frame("reuse", line=n) for n in range(12 + n % 5)] for n in range(300))
    trace = [REWRITES[rewrite](entry("alloc", frames=frames)) for frames in stacks]
    cited = [trace[-5]["frames"][1], trace[-4], *trace[-3]]
    data = pickle.dumps({**snapshot(trace), "cited": cited}, protocol)
    ours, hit_rate = load(data)
    assert ours == as_we_keep_it(pickle.loads(data))
    assert hit_rate > 0.9


def test_data_that_looks_like_a_numbered_slot_is_left_alone():
    texts = [(b"r" + struct.pack("<I", slot)).decode("latin-1") for slot in range(256, 380)]
    for count in range(200, 260, 7):
        value = {"before": [str(n) for n in range(count)], "texts": texts, "all": "".join(texts)}
        assert load(pickle.dumps(value, 2))[0] == value


@pytest.mark.parametrize("writer", WRITERS)
def test_stacks_that_share_their_first_thousand_frames_stay_apart(writer):
    places = [frame(line=line) for line in range(1003)]
    used = [(512 * n, 8, {"frames": places[: 999 + n % 5]}) for n in range(15)]
    data = WRITERS[writer]([segment(used)])
    assert load(data)[0] == as_we_keep_it(pickle.loads(data))


@pytest.mark.parametrize("writer", WRITERS)
def test_integers_of_every_width_keep_their_value(writer):
    values = [sign * (2**bits + step) for bits in range(63) for sign in (1, -1) for step in (1, 2)]
    values += [2**63, 2**64 - 2]
    data = WRITERS[writer](snapshot(entry("alloc", stream=value) for value in values))
    (trace,) = load(data)[0]["device_traces"]
    assert [each["stream"] for each in trace] == [value % 2**64 for value in values]


@pytest.mark.parametrize("writer", WRITERS)
def test_shared_entries_traces_and_lists_are_read_each_time(writer):
    nothing, pair = [], [entry("alloc", frames=[frame()]), *free()]
    trace = [*pair * 5, *(entry("snapshot", frames=nothing) for _ in range(9)), *pair]
    data = WRITERS[writer]({"segments": nothing, "device_traces": [trace, nothing, trace]})
    assert load(data)[0] == as_we_keep_it(pickle.loads(data))


def test_a_frame_whose_slot_spells_the_end_of_a_list_is_read():
    padding = [str(n) for n in range(int.from_bytes(b"eu", "little") - 20)]
    places = [{"name": "f", "filename": "a.py", "line": line} for line in range(40)]
    trace = [entry("alloc", frames=places[n % 3 :]) for n in range(50)]
    data = pickle.dumps({"padding": padding, **snapshot(trace, [])}, 4)
    assert b"jeu" in data
    assert load(data)[0] == as_we_keep_it(pickle.loads(data))


def test_a_long_string_between_frames_and_unknown_values_are_read():
    trace = [entry("alloc", extra={"a": [n]}, ratio=n / 3, flag=None) for n in range(30)]
    data = pickle.dumps({"log": "x" * 200_000, "blob": b"\x95", **snapshot(trace)}, 4)
    assert load(data, 5000)[0] == as_we_keep_it(pickle.loads(data))


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_a_pickle_that_calls_a_global_is_refused_by_name_and_nothing_runs(protocol, tmp_path):
    marker = tmp_path / "marker"
    inside = snapshot([*free() * 20, entry("alloc", note=MakesAFile(marker))])
    for content in (MakesAFile(marker), inside) if protocol else (MakesAFile(marker),):
        assert "io.open" in cli("replay", write(tmp_path, content, protocol)).error
    assert not marker.exists()


def test_even_a_harmless_global_is_refused(tmp_path):
    error = cli("replay", write(tmp_path, collections.OrderedDict(snapshot()))).error
    assert "collections.OrderedDict" in error


@pytest.mark.parametrize("content", [{"weights": [1]}, [1, 2], "text", {"segments": 3}])
def test_another_pickle_is_refused_with_the_way_to_make_a_snapshot(content, tmp_path):
    assert "_dump_snapshot" in cli("replay", write(tmp_path, content)).error


@pytest.mark.parametrize(
    ("opcodes", "words"),
    [
        (b"X" + struct.pack("<I", 2**32 - 1), "length"),
        (b"X" + struct.pack("<I", 2**25), "length"),
        (b"\x8d" + struct.pack("<Q", 2**62), "length"),
        (b"\x8b" + struct.pack("<I", 2**31 - 1), "length"),
        (b"\x95" + struct.pack("<Q", 2**33), "length"),
        (b"]r" + struct.pack("<I", 2**31), "memo index"),
        (b"j" + struct.pack("<I", 2**31), "memo index"),
        (b"(" * 5000, "nested"),
    ],
)
def test_what_the_file_cannot_back_is_refused_without_allocating_for_it(opcodes, words, tmp_path):
    path = write(tmp_path, b"\x80\x04}\x94(\x8c\x08segments" + opcodes + b"abcu.")
    assert words in cli("replay", path).error
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            replay(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_bytes_after_the_pickle_are_counted(tmp_path):
    result = replayed(tmp_path, pickle.dumps(snapshot()) * 2)
    assert (result.anomalies, result.complete) == ({"trailing_data": 1}, False)


@pytest.mark.parametrize("writer", ["protocol 2", "protocol 4", "libtorch"])
def test_a_file_cut_anywhere_is_incomplete_and_never_overstates(writer, tmp_path):
    results = 0
    for seed in range(4):
        content, truths = generated(seed, actions=60)
        data = WRITERS[writer](content)
        for length in (*range(12, len(data), len(data) // 15), len(data) - 1):
            try:
                result = replayed(tmp_path, data[:length])
            except InputError as error:
                assert "is cut before" in str(error)  # noqa: PT017
                continue
            results += 1
            assert (result.complete, result.anomalies["truncated"]) == (False, 1)
            assert set(result.anomalies) == {"truncated"}
            assert all(d.peak.bytes <= truths[name].peak for name, d in result.devices.items())
        assert {n: d.peak.bytes for n, d in result.devices.items()} == {
            name: truth.peak for name, truth in truths.items()
        }
    assert results > 40


@pytest.mark.parametrize("tail", [b"", bytes(4096)], ids=["cut", "zero-filled"])
def test_a_cut_trace_keeps_the_peak_that_it_had_reached_and_the_final_state(tail, tmp_path):
    trace = [entry("alloc", 0, 9000), *free(0, 9000), entry("alloc", 512, 77, lost="here")]
    data = pickle.dumps(snapshot(trace, [segment([(512, 77)])]))
    result = replayed(tmp_path, data[: data.index(b"here")] + tail)
    device = result.devices["cuda:0"]
    assert (device.peak.bytes, device.live_bytes, result.complete) == (9000, 77, False)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, length = rng.randrange(len(data)), rng.choice([1, 1, 2, 9, 60])
        choice = rng.randrange(5)
        if choice == 0:
            del data[at : at + length]
        elif choice == 1:
            source = rng.randrange(len(data))
            data[at:at] = data[source : source + length]
        else:
            data[at] = (
                rng.choice(b"}](euas\x94hjqrKMJN\x8a\x85\x86\xff") if choice == 2 else at % 256
            )
    return bytes(data)


@pytest.mark.parametrize("writer", ["protocol 2", "protocol 4", "libtorch"])
def test_mutated_files_give_a_result_or_a_clear_error(writer, tmp_path):
    rng, outcomes = random.Random(writer), collections.Counter()
    originals = [WRITERS[writer](generated(seed, actions=30)[0]) for seed in range(6)]
    for _ in range(250):
        try:
            replayed(tmp_path, mutated(rng.choice(originals), rng)).to_json()
            outcomes["result"] += 1
        except InputError as error:
            outcomes["unclear" if "\n" in str(error) or ";" not in str(error) else "error"] += 1
    assert outcomes.keys() == {"result", "error"}


def test_values_of_the_wrong_type_give_a_result_or_a_clear_error(tmp_path):
    odd = [None, True, -5, 2**63, 2**70, 1.5, float("nan"), "", "x", b"x", [], [1], {}, (1, "a")]
    rng, results = random.Random(0), 0
    for seed in range(100):
        content = generated(seed % 10, actions=20)[0]
        for _ in range(3):
            parent, key = content, rng.choice(list(content))
            while isinstance(parent[key], list | dict) and parent[key] and rng.random() < 0.85:
                parent = parent[key]
                key = rng.choice(list(parent if isinstance(parent, dict) else range(len(parent))))
            parent[key] = pickle.loads(pickle.dumps(rng.choice(odd)))
        outcome = cli("replay", write(tmp_path, content), "--json")
        results += "devices" in outcome.json if outcome.status == 0 else not outcome.error
    assert results > 75
