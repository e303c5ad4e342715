import json
import os
import signal
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamprof import Collector, replay
from streamprof.pipeline.follow.log import Follower
from streamprof.render.text.live_view import sparkline
from tests.ledger.model import stories
from tests.support import ROOT, STREAMPROF, cli, cli_process, gzipped, log_bytes, wait_for

END = log_bytes([{"ev": "session_end", "t": 99, "status": "success"}])


def produce(number, size):
    return log_bytes([{"ev": "produce", "t": number, "id": number, "size": size}])


class Watched:
    def __init__(self, path):
        self.path, self.notices = path, []
        self.follower = Follower(str(path), Collector, self.notices.append)

    def append(self, content):
        with self.path.open("ab") as file:
            file.write(content)
        return self.live_bytes()

    def live_bytes(self):
        while self.follower.poll():
            pass
        return sum(device.live_bytes for device in self.follower.snapshot().devices.values())


@pytest.fixture
def watched(tmp_path):
    watched = Watched(tmp_path / "log")
    yield watched
    watched.follower.finish()


def test_it_waits_for_the_file_and_for_the_rest_of_a_line(watched):
    assert watched.live_bytes() == 0
    assert "waiting" in watched.notices[0]
    line = produce(1, 1234)
    assert [watched.append(part) for part in (line[:3], line[3:-4], line[-4:])] == [0, 0, 1234]
    assert watched.follower.snapshot().complete


def test_program_output_may_come_long_before_the_first_event(watched):
    watched.append(b"loading data\n")
    assert watched.append(produce(1, 8)) == 8
    assert watched.follower.snapshot().anomalies == {"unreadable_line": 1}


def test_rotation_loses_nothing_of_either_file(watched):
    watched.append(produce(1, 1))
    with watched.path.open("ab", buffering=0) as old:
        watched.path.rename(watched.path.with_suffix(".1"))
        assert watched.append(b"") == 1
        old.write(produce(2, 10))
    assert watched.append(produce(3, 100)) == 111


@pytest.mark.parametrize("lines", [1, 2, 9])
def test_truncation_starts_afresh_even_if_the_file_has_outgrown_its_old_length(watched, lines):
    watched.append(produce(1, 7) + produce(2, 7))
    watched.path.write_bytes(b"".join(produce(n, 1) for n in range(lines)))
    assert watched.live_bytes() == lines
    assert "truncated" in watched.notices[-1]
    assert watched.follower.snapshot().anomalies == {}


def test_a_new_run_in_a_new_file_starts_afresh(watched):
    start = log_bytes([{"ev": "session_start", "t": 0}])
    watched.append(start + produce(1, 7))
    watched.path.unlink()
    assert watched.append(start + produce(2, 1)) == 1


def test_it_stops_at_the_end_of_the_session(watched):
    assert watched.append(produce(1, 8) + END + produce(2, 8)) == 8
    assert watched.follower.ended


@settings(max_examples=25)
@given(stories(), st.integers(20, 3000), st.booleans())
def test_tail_ends_with_the_figures_of_replay(tmp_path_factory, records, size, compressed):
    watched = Watched(tmp_path_factory.mktemp("tail") / "log")
    content = gzipped(log_bytes(records)) if compressed else log_bytes(records)[:-9]
    for start in range(0, len(content), size):
        with watched.path.open("ab") as file:
            file.write(content[start : start + size])
        watched.follower.poll()
    watched.follower.finish()
    assert watched.follower.snapshot() == replay(watched.path)


def test_a_finished_trace_of_another_format_is_read_to_its_end():
    trace = ROOT / "examples" / "transformer.pt.trace.json.gz"
    assert cli("tail", trace, "--json").json == cli("replay", trace, "--json").json


def test_the_end_of_a_pipe_stops_it():
    document = cli_process("tail", "-", "--json", stdin=produce(1, 8) + b'{"ev').json
    assert (document["events"], document["anomalies"]) == (1, {"cut_line": 1})


def test_idleness_stops_it_with_a_final_snapshot(tmp_path):
    (tmp_path / "log").write_bytes(b"".join(produce(n, 8) for n in range(5)))
    flags = ("-o", tmp_path / "out", "--idle-timeout", "200ms", "--every-events", 2)
    assert "2 events" in cli("tail", tmp_path / "log", *flags).out
    events = {p.stem: json.loads(p.read_text())["events"] for p in tmp_path.glob("out/*.json")}
    assert events == {"snapshot-000001": 2, "snapshot-000002": 4, "latest": 5}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_with_everything_written_so_far(tmp_path, number):
    log = tmp_path / "log"
    log.write_bytes(produce(1, 8))
    command = [*STREAMPROF, "tail", log, "-o", tmp_path, "--every", "50ms", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for((tmp_path / "snapshot-000001.json").exists)
        with log.open("ab") as file:
            file.write(produce(2, 8))
        process.send_signal(number)
        assert json.loads(process.stdout.read())["events"] == 2
    assert process.returncode == 0
    assert json.loads((tmp_path / "latest.json").read_text())["events"] == 2


def test_a_terminal_gets_a_live_screen_with_room_for_eight_devices(tmp_path):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    gpus = [{"ev": "produce", "t": 1, "id": -n, "size": 8, "device": f"cuda:{n}"} for n in range(8)]
    (tmp_path / "log").write_bytes(produce(1, 2048) + log_bytes(gpus))
    command = [*STREAMPROF, "tail", tmp_path / "log", "--every", "50ms"]
    environment = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1", "LINES": "24"}
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        screen = b""
        while b"cuda:7: live 8 B" not in screen:
            screen += os.read(ours, 65536)
        process.terminate()
    assert b"live 2.00 KiB" in screen
    assert b"largest of 1 live tensor" in screen


def test_a_sparkline_keeps_a_spike():
    assert sparkline([1] * 500 + [800] + [1] * 499, 4) == "▁▁█▁"


def test_it_stops_at_a_session_end_that_lacks_its_newline(watched):
    watched.append(produce(1, 8) + END[:-2])
    assert not watched.follower.ended
    watched.append(b"}")
    assert watched.follower.ended
    assert watched.follower.snapshot() == replay(watched.path)


def test_zeros_are_told_of_while_the_log_still_grows(watched):
    watched.append(produce(1, 8) + bytes(100) + produce(2, 8))
    assert watched.follower.snapshot().anomalies == {"zero_filled": 1}
    watched.append(END)
    assert watched.follower.snapshot() == replay(watched.path)


def test_it_goes_on_behind_the_hole_that_truncation_under_a_writer_leaves(watched):
    watched.append(produce(1, 7))
    watched.path.write_bytes(bytes(2**21) + produce(2, 1))
    assert watched.live_bytes() == 8
    assert watched.follower.snapshot().anomalies == {"truncated_in_place": 1, "zero_filled": 1}


def test_it_says_once_that_a_file_holds_no_event_yet(watched):
    watched.append(b"loading data\n")
    watched.append(b"still loading\n")
    assert watched.notices == [f"waiting for the first event in {watched.path}"]
    watched.append(END)


@pytest.mark.parametrize("encode", [gzipped, lambda text: text.decode().encode("utf-16")])
def test_a_log_may_grow_by_single_bytes_in_any_encoding(watched, encode):
    for byte in encode(produce(1, 8) + produce(2, 8) + END):
        watched.append(bytes([byte]))
    assert watched.follower.ended
    assert watched.follower.snapshot() == replay(watched.path)


def test_a_rotated_file_without_an_event_does_not_cost_the_final_snapshot(watched):
    watched.append(produce(1, 8))
    watched.path.rename(watched.path.with_suffix(".1"))
    watched.append(b"Killed\n")
    watched.follower.finish()
    assert watched.live_bytes() == 8
    assert watched.follower.snapshot().anomalies == {"unreadable_line": 1}
