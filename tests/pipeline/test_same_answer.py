"""Every command gives one input the same peak, findings, count of events and completeness."""

import json
import re
import shutil

import pytest

from tests.render.runs import data_of
from tests.support import ROOT, cli, sample

ROTATED = ROOT / "tests" / "data" / "cases" / "verdict_10_rotated"
GIB = 2**30

SAMPLES = [
    *(f"pytorch/snap_{name}.pickle" for name in ("tiny", "windows", "train_step", "ring_of_one")),
    *(f"pytorch/snap_{name}.pickle" for name in ("legacy_history", "wrapped_derived")),
    "pytorch/snap_oom_expandable_3gpu.pickle",
    *(f"pytorch/trace_cpu_{name}.json.gz" for name in ("transformer", "transformer_stack")),
    *(f"pytorch/trace_gpu_{name}.json.gz" for name in ("2021_resnet50", "2022_two_threads")),
    "pytorch/trace_gpu_2024_forward.json.gz",
    *(f"xla/cpu_{name}.hlo.pb" for name in ("control_flow", "convnet", "mlp", "no_temps")),
    *(f"xla/cpu_{name}.hlo.pb" for name in ("transformer", "transformer_deep")),
    *(f"xla/tpu_{name}.hlo.pb" for name in ("control_flow", "convnet", "mlp", "narrow_types")),
    *(f"xla/tpu_{name}.hlo.pb" for name in ("padded_attention", "capture_jit_f")),
    *(f"xla/{name}.xplane.pb" for name in ("jax_cpu_trace", "tf_cpu_bfc", "tpu_capture")),
    *(f"megengine/convnet{name}.memory_flow.svg" for name in ("", "_dtr", "_host")),
    *(f"megengine/convnet{name}.chrome_timeline.json" for name in ("_dtr", "_host")),
    *("megengine/convnet.chrome_timeline.json.gz", "megengine/convnet.graph_profile.json"),
    *(f"mxnet/convnet-{version}.log" for version in ("1.3.1", "1.5.1", "1.9.1")),
    *(f"mxnet/sparse_linear-{version}.log" for version in ("1.5.1", "1.9.1")),
    *("mxnet/half_gate-1.5.1.log", "mxnet/gluon-1.9.1.log", "mxnet/convnet-1.9.1.profile.json"),
]


def answer(snapshot):
    peaks = {name: device["peak"]["bytes"] for name, device in snapshot["devices"].items()}
    titles = [finding["title"] for finding in snapshot["findings"]]
    return peaks, titles, snapshot["events"], snapshot["complete"]


def on_the_page(path):
    page = data_of(path)
    data = page.get("report") or next(
        rank["report"] for rank in page["job"]["ranks"] if rank["file"] == page["job"]["urgent"]
    )
    findings = [finding for device in data["devices"] for finding in device["findings"]]
    titles = [finding["title"] for finding in sorted(findings, key=lambda each: -each["bytes"])]
    peaks = {device["name"]: device["peak"]["bytes"] for device in data["devices"]}
    events = int(re.match(r"[\d,]+", data["overview"])[0].replace(",", ""))
    return peaks, titles, events, data["complete"]


def check_every_command(path, folder):
    expected = peaks, titles, events, complete = answer(cli("replay", path, "--json").json)
    assert answer(cli("tail", path, "--json", "--idle-timeout", "1s").json) == expected

    assert cli("export", path, "--to", "log", "-o", folder / "log").status == 0
    assert answer(cli("replay", folder / "log", "--json").json) == expected

    table = folder / "table"
    assert cli("export", path, "--to", "parquet", "-o", table).status == 0
    assert answer(cli("replay", table, "--json").json) == expected
    assert cli("export", table, "--to", "log", "-o", folder / "again").status == 0
    assert (folder / "again").read_bytes() == (folder / "log").read_bytes()
    sql = "SELECT device, sum(size) AS size FROM tensors WHERE at_peak GROUP BY device"
    rows = cli("tensors", table, "--sql", sql, "--json").json["rows"]
    assert dict.fromkeys(peaks, 0) | {row["device"]: row["size"] for row in rows} == peaks

    assert cli("report", path, "-o", folder / "page").status == 0
    shown, *rest = on_the_page(folder / "page")
    assert ({**dict.fromkeys(peaks, 0), **shown}, *rest) == expected

    diagnosis = cli("diagnose", path, "--json").json
    assert [finding["title"] for finding in diagnosis["findings"]] == titles
    assert (diagnosis["events"], diagnosis["complete"]) == (events, complete)

    checked = json.loads(cli("check", path, "--max-peak", "1", "--json").out)
    assert (checked["peak_bytes"], checked["events"]) == (peaks, events)
    assert checked["complete"] == complete

    (rank,) = cli("ranks", path, "--json").json["ranks"]
    assert (rank["device_peaks"], rank["findings"], rank["events"], rank["complete"]) == expected
    return expected


@pytest.mark.parametrize("name", SAMPLES)
def test_of_each_sample(name, tmp_path):
    check_every_command(sample(name), tmp_path)


def test_of_a_rotated_log(tmp_path):
    peaks, _, _, complete = check_every_command(ROTATED / "rank1.jsonl", tmp_path)
    assert (list(peaks.values()), complete) == ([9 * GIB], True)


def test_of_a_rotated_log_whose_first_part_is_gone(tmp_path):
    log = shutil.copy(ROTATED / "rank1.jsonl", tmp_path)
    assert check_every_command(log, tmp_path)[-1] is False


def test_a_rotated_job_has_two_ranks_everywhere(tmp_path):
    job = cli("ranks", ROTATED, "--json").json
    assert [rank["peak_bytes"] for rank in job["ranks"]] == [6 * GIB, 9 * GIB]
    followed = cli("tail", ROTATED, "--json", "--idle-timeout", "1s").json
    assert [rank["peak_bytes"] for rank in followed["ranks"]] == [6 * GIB, 9 * GIB]
    assert (job["complete"], followed["complete"], followed["worst_rank"]) == (True, True, 1)
    assert cli("report", ROTATED, "-o", tmp_path / "page").status == 0
    assert list(on_the_page(tmp_path / "page")[0].values()) == [9 * GIB]
    exported = cli("export", ROTATED, "--to", "tensorboard", "-o", tmp_path / "board", "--json")
    assert exported.json["sessions"] == ["rank0", "rank1"]


@pytest.mark.parametrize("command", ["ranks", "tail", "report", "export"])
def test_files_that_are_no_traces_leave_a_job_complete(command, tmp_path):
    flags = {"report": ["-o", tmp_path / "page"], "export": ["--to", "tensorboard", "-o", tmp_path]}
    job = ROTATED.with_name("verdict_10_stray_files")
    assert cli(command, job, "--json", "--strict", *flags.get(command, ())).json["complete"]
