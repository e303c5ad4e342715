import errno
import json
import os
import subprocess
from pathlib import Path

import pytest

from streamprof import __version__
from streamprof.base.units import parse_size, parse_time
from tests.support import STREAMPROF, TRAINING_LOG, cli, cli_process, small_disk, write_log

MS = 10**6


@pytest.fixture
def log(tmp_path):
    """One more KiB each millisecond, for ten milliseconds."""
    produces = [
        {"ev": "produce", "t": n * MS, "id": n, "size": 1024, "name": "kib"} for n in range(10)
    ]
    return write_log(tmp_path / "log", [{"ev": "scope", "t": 0, "name": "grow"}, *produces])


def live_bytes(folder):
    return {
        path.stem: json.loads(path.read_text())["devices"]["cpu"]["live_bytes"] // 1024
        for path in folder.glob("*.json")
    }


def test_the_short_answer_names_the_peak_its_place_its_holders_and_the_next_command(log):
    out = cli("replay", log).out
    assert "peak 10.0 KiB (10,240 bytes in 10 tensors) at 9.00 ms, in grow" in out
    assert "10.0 KiB 100%  kib" in out
    assert out.splitlines()[-1].startswith("Next: streamprof ")


def test_until_counts_from_the_first_event_of_a_wall_clock(tmp_path, log):
    records = [json.loads(line) for line in log.read_text().splitlines()]
    epoch = write_log(tmp_path / "epoch", [r | {"t": r["t"] + 17 * 10**17} for r in records])
    for path in (log, epoch):
        assert (
            cli("replay", path, "--until", "3ms", "--json").json["devices"]["cpu"]["live_count"]
            == 4
        )


def test_snapshots_come_every_so_much_trace_time(tmp_path, log):
    cli("replay", log, "-o", tmp_path / "out", "--every", "4ms")
    assert live_bytes(tmp_path / "out") == {
        "snapshot-000001": 5,
        "snapshot-000002": 9,
        "latest": 10,
    }


def test_keep_removes_only_our_own_oldest_snapshots(tmp_path, log):
    out = tmp_path / "out"
    out.mkdir()
    theirs = {out / name: b"mine" for name in ("snapshot-000002.svg", "snapshot-000001.txt")}
    for path, content in theirs.items():
        path.write_bytes(content)
    cli("replay", log, "-o", out, "--every-events", 3, "--keep", 2)
    assert live_bytes(out) == {"snapshot-000003": 5, "snapshot-000004": 8, "latest": 10}
    assert {path: path.read_bytes() for path in theirs} == theirs
    assert len(list(out.iterdir())) == 8


def test_somebody_elses_latest_is_not_replaced(tmp_path, log):
    (tmp_path / "latest.json").write_text("{}")
    assert "not streamprof's" in cli("replay", log, "-o", tmp_path).error
    assert (tmp_path / "latest.json").read_text() == "{}"


def test_a_full_disk_leaves_the_last_good_snapshot_whole(tmp_path, log, monkeypatch):
    out = tmp_path / "out"
    cli("replay", log, "-o", out, "--until", "1ms")
    before = {path: path.read_bytes() for path in out.iterdir()}

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", no_space)
    assert "free some space" in cli("replay", log, "-o", out).error
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_write_that_fails_midway_is_one_line(tmp_path, log):
    outcome = cli_process("replay", log, "-o", tmp_path / "out", **small_disk(1000))
    assert "cannot write" in outcome.error
    assert list((tmp_path / "out").iterdir()) == []


def test_repairs_reach_every_output_and_fail_only_under_strict(tmp_path, log):
    log.write_bytes(log.read_bytes() + b"oops\n")
    outcome = cli("replay", log, "-o", tmp_path / "out")
    saved = [path.read_text() for path in (tmp_path / "out").iterdir()]
    assert outcome.status == 0
    assert all("unreadable_line" in text for text in (outcome.out, outcome.err, *saved))
    assert cli("replay", log, "--strict").status == 1


def test_a_saved_snapshot_replays_as_itself(tmp_path, log):
    first = cli("replay", log, "-o", tmp_path, "--json").json
    assert cli("replay", tmp_path / "latest.json", "--json").json == first
    assert "saved snapshot" in cli("flow", tmp_path / "latest.json", "--json").error


def test_control_characters_in_names_are_spelled_out(tmp_path):
    name = "\x1b[2J[bold]x\u202e\n"
    path = write_log(
        tmp_path / "log", [{"ev": "produce", "t": 0, "id": 1, "size": 1, "name": name}]
    )
    assert r"\x1b[2J[bold]x\u202e\n" in cli("replay", path).out


@pytest.mark.parametrize(
    "flags",
    [
        ["-o", "out", "--every", "0"],
        ["-o", "out", "--every", "1s", "--every-events", "5"],
        ["--until", "soon"],
        ["--capacity", "lots"],
    ],
)
def test_wrong_usage_exits_2(log, flags):
    assert cli("replay", log, *flags).status == 2


def test_a_missing_file_is_one_line(tmp_path):
    assert "No such file" in cli("replay", tmp_path / "nothing").error


def test_version():
    assert cli_process("--version").out == f"streamprof {__version__}\n"


def test_typed_quantities():
    sizes = ["10GiB", "10 GB", "1e9", "1.5kib", "7"]
    assert list(map(parse_size, sizes)) == [10 * 2**30, 10**10, 10**9, 1536, 7]
    times = ["500ms", "2", "1.5min", "3us"]
    assert list(map(parse_time, times)) == [500 * MS, 2 * 10**9, 90 * 10**9, 3000]
    assert parse_time("12", "point") == 12


def test_a_terminal_gets_a_progress_bar(log):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}
    subprocess.run([*STREAMPROF, "replay", log], stderr=theirs, env=environment, check=True)
    assert "bytes" in os.read(ours, 65536).decode()


def test_the_synthetic_training_log_gives_its_makers_answers(tmp_path):
    made = subprocess.run([*TRAINING_LOG, "30000"], capture_output=True)
    answers = json.loads(made.stderr)
    document = cli_process("replay", "-", "--json", stdin=made.stdout).json
    device = document["devices"]["cuda:0"]
    assert (document["events"], len(device["steps"])) == (answers["events"], answers["steps"])
    assert {key: device["peak"][key] for key in answers["peak"]} == answers["peak"]


def test_periodic_snapshots_without_a_folder_get_a_warning(log):
    outcome = cli("replay", log, "--every", "1ms", "--json")
    assert outcome.json == cli("replay", log, "--json").json
    assert "-o DIR" in outcome.err


def in_shell(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *STREAMPROF, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["replay"], ["replay", "--json"], ["flow", "--json"]])
def test_a_full_disk_behind_standard_output_gets_one_line(log, arguments):
    status, errors = in_shell(">/dev/full", *arguments, log)
    (line,) = errors.splitlines()
    assert status == 1
    assert "cannot write standard output" in line


def test_closed_standard_streams_do_no_harm(tmp_path, log):
    assert in_shell("<&- >&- 2>&-", "replay", log, "-o", tmp_path / "out") == (0, "")
    written = json.loads((tmp_path / "out" / "latest.json").read_text())
    assert written == cli("replay", log, "--json").json
