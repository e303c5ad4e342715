"""A snapshot however it was saved, and what the newest PyTorch puts in it."""

import base64
import io
import json
import pickle
import random
import tracemalloc
import zipfile

import pytest

from streamprof import replay
from streamprof.base.errors import InputError
from tests.readers.torch_snapshot.snapshots import (
    BASE,
    MIB,
    entry,
    frame,
    free,
    generated,
    replayed,
    segment,
    snapshot,
    write,
)
from tests.readers.torch_snapshot.test_pickle import mutated
from tests.support import ROOT, check_reader, cli, cli_process, figures, gzipped

CASES = ROOT / "tests" / "data" / "cases"


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def page(value):
    files = [{"name": "s.pickle", "base64": base64.b64encode(pickle.dumps(value) + b"\0").decode()}]
    return f"\n<!DOCTYPE html>\n<script>const local_files = {json.dumps(files)}\n</script>".encode()


FORMS = {
    "json": lambda value: json.dumps(value).encode(),
    "indented json": lambda value: json.dumps(value, indent=2, sort_keys=True).encode(),
    "json in UTF-16": lambda value: json.dumps(value, ensure_ascii=False).encode("utf-16"),
    "json with points": lambda value: json.dumps(
        json.loads(json.dumps(value), parse_int=float)
    ).encode(),
    "page": page,
    "zip": lambda value: zipped({"s.pickle": pickle.dumps(value)}),
    "zip from a Mac": lambda value: zipped(
        {"run/": b"", "run/s.html": page(value), "__MACOSX/run/._s.html": b"x", "README.md": b"hi"}
    ),
    "nested": lambda value: gzipped(
        zipped({"s.pt": zipped({"s/data.pkl": pickle.dumps(value, 2)})})
    ),
}


@pytest.mark.parametrize(
    "ending", [".html", ".json", "_torch_save.pt", ".zip", "_protocol2.pickle"]
)
def test_each_saved_form_has_the_peak_of_its_blocks(ending, tmp_path):
    result = check_reader(CASES / f"kind_snapshot{ending}", tmp_path)
    device = result["devices"]["cuda:0"]
    assert (device["peak"]["bytes"], device["live_bytes"]) == ((500 + 6 * 48) * MIB, 500 * MIB)
    assert (result["complete"], result["anomalies"]) == (True, {})


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_the_plain_pickle_gives(form, tmp_path):
    for seed in range(4):
        value = generated(seed)[0]
        expected = replayed(tmp_path, value).to_dict()
        assert figures(replayed(tmp_path, FORMS[form](value)).to_dict()) == figures(expected)


def test_a_zip_may_come_through_a_pipe():
    piped = cli_process("replay", "-", "--json", stdin=(CASES / "kind_snapshot.zip").read_bytes())
    assert piped.json["devices"]["cuda:0"]["peak"]["bytes"] == (500 + 6 * 48) * MIB


@pytest.mark.parametrize("zipped_form", [True, False])
def test_torch_save_is_read_and_a_checkpoint_is_named_as_one(zipped_form, tmp_path):
    torch = pytest.importorskip("torch")
    path, options = tmp_path / "saved.pt", {"_use_new_zipfile_serialization": zipped_form}
    torch.save(snapshot([entry("alloc", size=300)], [segment([(0, 300)])]), path, **options)
    result = replay(path)
    assert (result.devices["cuda:0"].peak.bytes, result.complete) == (300, True)
    torch.save(torch.nn.Linear(2, 2).state_dict(), path, **options)
    assert "checkpoint" in cli("replay", path).error


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped({"a.pickle": b"1", "b.pickle": b"2"}), "2 files (a.pickle, b.pickle)"),
        (zipped({"a.pickle": b"1"})[:-9], "cut, damaged or encrypted"),
        (b'{"device_traces": [[{"frames": ' + b"[" * 100_000, "nested too deep"),
        (page(snapshot()).replace(b"gASV", b"gA*V").replace(b"gAWV", b"gA*V"), "damaged"),
    ],
)
def test_a_refusal_names_its_cause(content, words, tmp_path):
    assert words in cli("replay", write(tmp_path, content)).error


@pytest.mark.parametrize("form", ["json", "page"])
def test_a_cut_file_is_incomplete_or_refused_and_never_above_the_whole(form, tmp_path):
    value, truths = generated(0, actions=40)
    whole = FORMS[form](value)
    for length in range(150, len(whole) - 30, len(whole) // 40):
        try:
            result = replayed(tmp_path, whole[:length])
        except InputError:
            continue
        assert not result.complete
        assert all(d.peak.bytes <= truths[name].peak for name, d in result.devices.items())


@pytest.mark.parametrize("form", ["json", "page", "zip"])
def test_mutated_forms_give_a_result_or_an_error_of_one_line(form, tmp_path):
    rng, results = random.Random(form), 0
    originals = [FORMS[form](generated(seed, actions=20)[0]) for seed in range(4)]
    for _ in range(120):
        try:
            results += bool(replayed(tmp_path, mutated(rng.choice(originals), rng)).to_json())
        except InputError as error:
            assert "\n" not in str(error)  # noqa: PT017
    assert results < 120


def test_json_is_not_held_in_memory(tmp_path):
    trace = [entry("alloc", frames=[frame("f" * 20_000)]) for _ in range(1500)]
    path = write(tmp_path, FORMS["json"](snapshot(trace)))
    replay(CASES / "kind_snapshot.json")  # for the imports
    tracemalloc.start()
    replay(path)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < path.stat().st_size / 2


def test_metadata_becomes_a_scope_and_an_annotation_a_name(tmp_path):
    trace = [
        entry("alloc", 0, 100, user_metadata="teacher", frames=[frame()]),
        entry("alloc", 512, 50, user_metadata="", frames=[frame()]),
        entry("annotate", 512, 0, user_metadata="saved for backward"),
        entry("annotate", 512, 0, user_metadata="again"),
    ]
    result = replayed(tmp_path, snapshot(trace, [segment([(0, 100), (512, 50)])]))
    peak = result.devices["cuda:0"].peak
    assert (peak.by_scope, result.anomalies) == ({"teacher": 100, "": 50}, {})
    assert peak.by_name == {"train.step": 100, "saved for backward": 50}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("with_blocks", [False, True])
def test_pinned_memory_is_a_device_of_its_own(nested, with_blocks, tmp_path):
    trace = [entry("segment_alloc", 0, 4096), entry("alloc", 0, 4096), *free(0, 4096)]
    segments = [segment(size=4096), segment([(8192, 1024)], 8192, 1024)]
    if not with_blocks:
        segments = [
            {"address": BASE + at, "size": size, "allocated": used, "active": used}
            for at, size, used in ((0, 4096, False), (8192, 1024, True))
        ]
    value = snapshot(host_segments=segments, host_traces=[trace] if nested else trace)
    result = replayed(tmp_path, value)
    host = result.devices["pinned_host"]
    assert (host.peak.bytes, host.live_bytes, host.reserved.bytes) == (5120, 1024, 5120)
    assert (result.devices["cuda:0"].peak.bytes, result.anomalies) == (0, {})


def test_an_xpu_is_told_by_its_allocators_settings(tmp_path):
    settings = {"PYTORCH_ALLOC_CONF": "", "expandable_segments": False}
    assert list(replayed(tmp_path, snapshot(allocator_settings=settings)).devices) == ["xpu:0"]
    settings["max_split_size"] = -1
    assert list(replayed(tmp_path, snapshot(allocator_settings=settings)).devices) == ["cuda:0"]


def test_stacks_give_phases_and_the_categories_that_are_sure(tmp_path):
    torch = "/env/site-packages/torch/"
    call, step = (
        frame("_call_impl", f"{torch}nn/modules/module.py"),
        frame("step", f"{torch}optim/adam.py"),
    )
    stacks = [
        [frame("_apply", f"{torch}nn/modules/module.py"), frame()],
        [frame("attend"), call, step, frame()],  # an optimizer's closure
        [frame("update", "/env/site-packages/transformers/cache_utils.py"), call],
        [],  # the backward thread
        [frame("torch::autograd::AccumulateGrad::apply", "??")],
        [frame("_init_group", f"{torch}optim/adam.py"), step],
        [frame("_multi_tensor_adam", f"{torch}optim/adam.py"), step],
    ]
    trace = [entry("alloc", 512 * n, 2**n, frames=stack) for n, stack in enumerate(stacks)]
    used = [(512 * n, 2**n) for n in range(7)]
    device = replayed(tmp_path, snapshot(trace, [segment(used)])).devices["cuda:0"]
    phases = {each.phase: each.bytes for each in device.phases}
    assert phases == {"": 1, "forward": 7, "backward": 31, "optimizer": 127}
    names = ("parameter", "activation", "kv_cache", "", "gradient", "optimizer", "temporary")
    assert device.peak.by_category == {name: 2**n for n, name in enumerate(names)}
