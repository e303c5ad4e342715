import gzip
import json
import random
import re
import xml.etree.ElementTree as ElementTree

import pytest
from google.protobuf.json_format import MessageToDict

from streamprof.base.protos import message_class
from tests.readers.xla.modules import (
    ALLOC,
    DATA,
    FREE,
    MIB,
    SHARE,
    ModuleBuilder,
    array,
    comparable,
    one_buffer_module,
    random_module,
)
from tests.support import check_reader, cli, cli_process, expected, gzipped, sample

CPU = ("control_flow", "convnet", "mlp", "no_temps", "transformer", "transformer_deep")
TPU = ("capture_jit_f", "control_flow", "convnet", "mlp", "narrow_types", "padded_attention")
ANSWERS = [
    *((f"cpu_{name}", 0) for name in CPU),
    *((f"tpu_{name}", space) for name in TPU for space in (0, 1)),
    ("tpu_capture_jit_f", 5),
]
CONTROL_FLOW = DATA / "cpu_control_flow.hlo.pb"


def heap(path, space=0, *flags):
    return cli("heap", path, "--json", "--memory-space", space, *flags).json


def assert_equals_xprof(path, space, answer):
    assert comparable(heap(path, space)) == comparable(answer)
    replayed = cli("replay", path, "--json", "--memory-space", space).json
    peaks = [device["peak"]["bytes"] for device in replayed["devices"].values()]
    assert sum(peaks) == answer.get("peakHeapMib", 0) * MIB
    assert replayed["anomalies"] == {}


@pytest.mark.parametrize(("name", "space"), ANSWERS)
def test_heap_and_replay_reproduce_xprof_on_every_sample(name, space):
    answer = expected(f"xla/{name}.space{space}" if space else f"xla/{name}")
    assert_equals_xprof(sample(f"xla/{name}.hlo.pb"), space, answer)


@pytest.mark.parametrize(
    ("name", "space"), [("cpu_control_flow", 0), ("tpu_narrow_types", 0), ("tpu_narrow_types", 1)]
)
def test_heap_and_replay_reproduce_xprof_on_our_own_modules(name, space):
    answer = DATA / f"{name}{f'.space{space}' if space else ''}.expected.json"
    assert_equals_xprof(DATA / f"{name}.hlo.pb", space, json.loads(answer.read_bytes()))


def test_heap_and_replay_reproduce_xprof_on_random_sharing_and_shapes(tmp_path):
    answers = json.loads(gzip.decompress((DATA / "random_modules.expected.json.gz").read_bytes()))
    for seed, by_space in answers.items():
        path = random_module(int(seed)).write(tmp_path / "module")
        for space, answer in by_space.items():
            assert_equals_xprof(path, space, answer)


def test_a_module_passes_the_shared_reader_check(tmp_path):
    snapshot = check_reader(CONTROL_FLOW, tmp_path)
    peak = snapshot["devices"]["space:0"]["peak"]
    assert (snapshot["clock"], peak["t"]) == ("point", heap(CONTROL_FLOW)["peakHeapSizePosition"])
    assert any(line.startswith("programs.py:") for line in peak["by_line"])


def test_a_sharer_revives_freed_memory_with_the_size_of_its_root(tmp_path):
    module = ModuleBuilder()
    arena = module.allocation(3 * MIB)
    root, sharer, other = (module.buffer(arena, size * MIB) for size in (2, 1, 1))
    module.trace((ALLOC, root), (FREE, root), (SHARE, sharer, root), (ALLOC, other), (FREE, sharer))
    result = heap(module.write(tmp_path / "module"))
    assert result["heapSizes"] == [0, 2, 0, 2, 3, 1]
    assert [held["logicalBufferId"] for held in result["maxHeap"]] == [sharer, other]
    assert result["logicalBufferSpans"][str(sharer)] == {"start": 2, "limit": 4}


def test_a_broken_trace_is_repaired_and_counted(tmp_path):
    module = ModuleBuilder()
    buffer = module.buffer(module.allocation(MIB), MIB)
    module.trace((ALLOC, buffer), (ALLOC, 99), (FREE, buffer), (FREE, buffer))
    path = module.write(tmp_path / "module")
    result = heap(path)
    assert (result["peakHeapMib"], result["complete"]) == (1, False)
    assert result["anomalies"] == {"bad_heap_event": 1, "unknown_buffer": 1}
    assert cli("heap", path, "--strict").status == 1


def test_an_older_module_that_names_its_instructions_is_read(tmp_path):
    module = one_buffer_module("old", MIB)
    at = module.assignment.logical_buffers[0].defined_at
    at.instruction_id, at.instruction_name = 0, "op.1"
    (held,) = heap(module.write(tmp_path / "module"))["maxHeap"]
    assert held["label"] == "op.1: f32[262144]{0} # "


def test_temporaries_outside_the_trace_are_noted(tmp_path):
    module = one_buffer_module("jit_f", MIB)
    module.allocation(5 * MIB)
    assert "leaves out 5.00 MiB" in cli("heap", module.write(tmp_path / "module")).out


def test_the_padding_table_ranks_by_waste_even_away_from_the_peak(tmp_path):
    module = ModuleBuilder()
    arena = module.allocation(9 * MIB)
    large = module.buffer(arena, 9 * MIB, array(2 * MIB), name="large")
    sparse = module.buffer(arena, 4 * MIB, array(MIB // 4), name="wasteful")
    module.trace((ALLOC, large), (FREE, large), (ALLOC, sparse))
    rows = cli("heap", module.write(tmp_path / "m")).out.split("Most padding")[1].splitlines()[3:]
    assert [row.split()[:7] for row in rows] == [
        ["3.00", "MiB", "4.00", "MiB", "4.00x", "2-2", "wasteful"],
        ["1.00", "MiB", "9.00", "MiB", "1.12x", "0-1", "large"],
    ]


def test_the_full_table_has_every_object_allocation_and_point():
    answer = json.loads((DATA / "cpu_control_flow.expected.json").read_bytes())
    out = cli("heap", CONTROL_FLOW, "--full").out
    names = [held.get("instructionName", "small") for held in answer["maxHeap"]]
    names += [b["hloName"] for a in answer["indefiniteLifetimes"] for b in a["logicalBuffers"]]
    assert all(name in out for name in names)
    assert all(f" {round(size * MIB):,} " in out for size in answer["heapSizes"][1:])


def test_the_binary_and_json_files_hold_the_printed_result(tmp_path):
    binary, text = tmp_path / "heap.pb", tmp_path / "heap.json"
    printed = heap(CONTROL_FLOW, 0, "-o", binary, "-o", text)
    assert (
        MessageToDict(message_class("heap.PreprocessResult").FromString(binary.read_bytes()))
        == printed
    )
    assert json.loads(text.read_bytes()) == printed
    assert cli("heap", CONTROL_FLOW, "-o", tmp_path / "heap.png").status == 2


def test_the_picture_has_its_four_parts_and_keeps_names_as_text(tmp_path):
    module = one_buffer_module("jit_f", MIB)
    module.main.instructions[0].name = "<script>&\x07"
    picture = tmp_path / "heap.svg"
    assert cli("heap", module.write(tmp_path / "module"), "-o", picture).status == 0
    words = " ".join(ElementTree.parse(picture).getroot().itertext())
    for part in ("unpadded", "Spans of", "order of birth", "by size", "<script>&\\x07"):
        assert part in words


def test_a_compressed_module_is_read_from_standard_input():
    piped = cli_process("heap", "-", "--json", stdin=gzipped(CONTROL_FLOW.read_bytes()))
    assert piped.json == heap(CONTROL_FLOW)


@pytest.mark.parametrize("command", ["heap", "plan", "replay"])
def test_a_module_without_a_buffer_assignment_names_the_right_file(command, tmp_path):
    module = one_buffer_module("jit_f", MIB)
    module.hlo.ClearField("buffer_assignment")
    forms = [
        module.hlo.SerializeToString(),
        module.hlo.hlo_module.SerializeToString(),
        b"HloModule jit_f, is_scheduled=true\n",
        b"BufferAssignment:\nallocation 0: size 4, constant:\n",
    ]
    for content in forms:
        (tmp_path / "module").write_bytes(content)
        assert "after_optimizations.hlo.pb" in cli(command, tmp_path / "module").error


@pytest.mark.parametrize("command", ["heap", "plan", "replay"])
def test_a_cut_or_foreign_protobuf_gets_one_line(command, tmp_path):
    path = tmp_path / "module"
    for whole in (CONTROL_FLOW, DATA / "tf_cpu_bfc.xplane.pb"):
        path.write_bytes(whole.read_bytes()[:5000])
        assert "cut or damaged" in cli(command, path).error
    path.write_bytes(b"\n\x12\n\x01x\x12\x0bPlaceholder\x1a\x00")
    assert str(path) in cli(command, path).error


def test_damaged_bytes_give_a_result_or_one_line(tmp_path):
    choose, path = random.Random(1), tmp_path / "damaged"
    for original in (DATA / "tpu_narrow_types.hlo.pb", DATA / "tf_cpu_bfc.xplane.pb") * 20:
        content = bytearray(original.read_bytes())
        content[-choose.randrange(1, 4000)] = choose.randrange(128)
        path.write_bytes(content)
        for command in ("heap", "plan"):
            outcome = cli(command, path, "--json", "--memory-space", 1)
            assert outcome.error if outcome.status else outcome.json


@pytest.fixture
def dump_folder(tmp_path):
    unassigned = one_buffer_module("jit_step", 64 * MIB)
    unassigned.hlo.ClearField("buffer_assignment")
    unassigned.write(tmp_path / "module_0002.jit_step.before_optimizations.hlo.pb")
    for stem, size in (
        ("0001.jit_add.cpu_", 1),
        ("0002.jit_step.sm_9.0_gpu_", 3),
        ("0003.jit_add.", 2),
    ):
        module = one_buffer_module(stem.split(".")[1], size * MIB)
        module.write(tmp_path / f"module_{stem}after_optimizations.hlo.pb")
    return tmp_path


def test_a_dump_folder_gives_its_largest_final_module_and_says_so(dump_folder):
    assert heap(dump_folder)["peakHeapMib"] == 3
    assert "one of 3 modules" in cli("replay", dump_folder).out
    assert cli("heap", dump_folder, "--list-modules", "--json").json["modules"] == [
        {"name": "module_0002.jit_step", "allocated_bytes": 3 * MIB},
        {"name": "module_0003.jit_add", "allocated_bytes": 2 * MIB},
        {"name": "module_0001.jit_add", "allocated_bytes": MIB},
    ]


def test_a_module_of_a_dump_folder_is_chosen_by_any_sure_part_of_its_name(dump_folder):
    assert heap(dump_folder, 0, "--module", "module_0001")["peakHeapMib"] == 1
    assert heap(dump_folder, 0, "--module", "step")["peakHeapMib"] == 3
    assert "fits several" in cli("heap", dump_folder, "--module", "jit_add").error
    assert "module_0002.jit_step" in cli("heap", dump_folder, "--module", "absent").error


def test_a_folder_without_a_usable_module_says_what_to_do(tmp_path):
    assert re.search("ranks.*runs", cli("replay", tmp_path).error)
    (tmp_path / "module_0001.jit_f.before_optimizations.txt").touch()
    assert "--xla_dump_hlo_as_proto" in cli("heap", tmp_path).error
    (tmp_path / "module_0001.jit_f.before_optimizations.hlo.pb").touch()
    assert "after_optimizations.hlo.pb" in cli("heap", tmp_path).error
