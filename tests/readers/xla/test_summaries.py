"""JAX's device memory profile, and XLA's memory usage report."""

import gzip

import pytest

from tests.support import ROOT, check_reader, cli

DATA = ROOT / "tests" / "data"
PROFILE = DATA / "cases" / "kind_jax_device_memory.prof"
REPORT = DATA / "cases" / "kind_xla.memory-usage-report.txt"
MIB = 2**20


def test_a_device_memory_profile_is_one_moment_by_line(tmp_path):
    device = check_reader(PROFILE, tmp_path)["devices"]["cpu:0"]
    assert (device["live_bytes"], device["live_count"]) == (16 * MIB, 5)
    lines = {line.split()[0]: size for line, size in device["peak"]["by_line"].items()}
    assert lines == {
        "make_jax.py:39": 12 * MIB,
        "make_jax.py:43": 2 * MIB,
        "make_jax.py:58": 2 * MIB,
    }
    assert "one moment" in cli("check", PROFILE, "--max-peak", "1GiB").error


def test_another_kind_of_profile_and_a_cut_one_are_named(tmp_path):
    content, path = gzip.decompress(PROFILE.read_bytes()), tmp_path / "profile"
    path.write_bytes(content.replace(b"allocations", b"samples_cpu"))
    assert "not of JAX's device memory" in cli("replay", path).error
    path.write_bytes(content[:900])
    assert "cut or damaged" in cli("replay", path).error


def test_a_usage_report_gives_its_allocations(tmp_path):
    peak = check_reader(REPORT, tmp_path)["devices"]["space:0"]["peak"]
    assert [tensor["size"] for tensor in peak["tensors"]] == [4 * MIB] * 3 + [2 * MIB] * 3


@pytest.mark.parametrize(
    ("name", "total", "temporaries"),
    [("jax_0_5", 5_471_804, 5_018_404), ("jax_0_10", 4_761_740, 4_308_340)],
)
def test_a_reports_heap_is_what_memory_analysis_said(name, total, temporaries):
    """Both are of one gradient of four attention layers, with 293,200 bytes of arguments."""
    result = cli("replay", DATA / "xla" / f"usage_report_{name}.txt", "--json").json
    peak = result["devices"]["space:0"]["peak"]
    assert peak["bytes"] == total
    assert peak["by_category"]["temporary"] == pytest.approx(temporaries, rel=0.001)
    assert peak["by_category"].get("parameter", 293_200) == 293_200


def test_a_cut_report_keeps_its_total_and_shows_what_is_not_listed(tmp_path):
    path, text = tmp_path / "report", REPORT.read_text(encoding="utf-8")
    path.write_text(text[: text.index("2.00MiB(100%)")], encoding="utf-8")
    by_name = cli("replay", path, "--json").json["devices"]["space:0"]["peak"]["by_name"]
    assert by_name == {"f32[1024,1024]": 12 * MIB, "(not listed in the report)": 6 * MIB}
    assert "one of 0" in cli("replay", path, "--memory-space", "1").error


def test_a_shape_that_never_closes_takes_no_time(tmp_path):
    path, text = tmp_path / "report", REPORT.read_text(encoding="utf-8")
    path.write_text(text.replace("1024]", "1" * 150), encoding="utf-8")
    assert cli("replay", path, "--json").json["devices"]["space:0"]["peak"]["bytes"] == 18 * MIB
