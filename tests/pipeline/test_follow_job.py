import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from streamprof import Collector
from streamprof.pipeline.follow.job import JobFollower
from tests.compare.many_logs import MIB, training, write_training
from tests.compare.test_job import peaks
from tests.export.test_tensorboard import EXPERIMENT, series, sessions
from tests.support import STREAMPROF, cli, log_bytes, wait_for, write_log


@contextmanager
def tailing(*arguments):
    command = [*STREAMPROF, "tail", *arguments, "--every", "50ms", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def answer(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return json.loads(out)


def append(path, records):
    with path.open("ab") as file:
        file.write(log_bytes(records))


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr("streamprof.pipeline.follow.job.SCAN_SECONDS", 0)
    monkeypatch.setattr("streamprof.pipeline.follow.job.GRACE_SECONDS", 0)
    jobs = []

    def start(location):
        jobs.append(JobFollower(str(location), lambda file, name: Collector(), print))
        return jobs[-1]

    yield start
    for job in jobs:
        job.finish()


def until_peaks(job, expected):
    def reached():
        job.poll()
        return {row.rank: row.peak_bytes - MIB for row in job.result().ranks} == expected

    wait_for(reached)


def test_a_job_is_followed_until_its_last_rank_has_ended(tmp_path):
    logs, out, board = tmp_path / "logs", tmp_path / "logs" / "out", tmp_path / "board"

    def shown():
        latest = out / "latest.json"
        return peaks(json.loads(latest.read_text())) if latest.exists() else {}

    write_training(logs / "a.jsonl", [MIB], header={"rank": 0, "world_size": 2}, end="success")
    with tailing(logs, "-o", out, "--tensorboard", board) as tail:
        wait_for(lambda: shown() == {0: 2 * MIB})
        late = training([MIB, 4 * MIB], header={"rank": 1, "world_size": 2}, end="failure")
        write_log(logs / "b.jsonl", late[:-3])
        wait_for(lambda: shown() == {0: 2 * MIB, 1: 2 * MIB})
        append(logs / "b.jsonl", late[-3:])
        result = answer(tail)
    assert result == cli("ranks", logs, "--json").json
    assert shown() == peaks(result) == {0: 2 * MIB, 1: 5 * MIB}
    assert "worst: rank 1" in (out / "latest.svg").read_text()
    statuses = {name: run["status"] for name, run in sessions(board).items()}
    assert statuses == {"a-memory": "success", "b-memory": "failure"}


def test_a_folder_that_is_made_later_is_followed_until_an_interrupt(tmp_path):
    with tailing(tmp_path / "logs") as tail:
        assert "waiting" in tail.stderr.readline()
        write_training(tmp_path / "logs" / "rank4.jsonl", [MIB])
        wait_for(lambda: "1 rank" in tail.stderr.readline())
        tail.send_signal(signal.SIGINT)
        assert peaks(answer(tail)) == {4: 2 * MIB}


def test_steps_reach_tensorboard_while_the_log_grows(tmp_path):
    log, board = tmp_path / "run.jsonl", tmp_path / "board"
    records = training([MIB, 3 * MIB], start={"hparams": {"batch": 2}}, end="success")
    write_log(log, records[:-3])
    with tailing(log, "--tensorboard", board, "--hparam", "gpu=a100") as tail:
        wait_for(lambda: series(board).get("memory/step_peak_mib") == [(0, 2)])
        assert sessions(board)["run-memory"]["status"] == "unknown"
        assert EXPERIMENT not in series(board)  # the training may be about to write here
        append(log, records[-3:])
        assert answer(tail)["session"]["status"] == "success"
    found, run = series(board), sessions(board)["run-memory"]
    assert found["memory/step_peak_mib"] == [(0, 2), (1, 4)]
    assert [len(rows) for tag, rows in found.items() if tag.startswith("_hparams_")] == [1, 1, 1]
    assert (run["status"], run["hparams"]) == ("success", {"batch": 2, "gpu": "a100"})


def test_a_log_that_starts_afresh_is_a_new_session(tmp_path):
    log, board = tmp_path / "run.jsonl", tmp_path / "board"
    write_training(log, [MIB, MIB], start={"hparams": {"batch": 1}})
    with tailing(log, "--tensorboard", board) as tail:
        wait_for(lambda: "memory/peak_mib" in series(board))
        write_training(log, [2 * MIB], start={"hparams": {"batch": 2}}, end="success")
        answer(tail)
    found = [(run["hparams"]["batch"], run["peak_bytes"]) for run in sessions(board).values()]
    assert found == [(1, 2 * MIB), (2, 3 * MIB)]


def test_program_output_beside_the_logs_does_not_keep_the_job_open(tmp_path, follow):
    write_training(tmp_path / "rank0.jsonl", [1], end="success")
    (tmp_path / "stdout.txt").write_text("epoch 1\n")
    job = follow(tmp_path)
    wait_for(lambda: job.poll() is None or job.ended)
    assert (job.result().complete, job.result().notes) == (
        True,
        ["Passed over 1 other file: stdout.txt"],
    )


def test_a_rotated_log_stays_one_rank(tmp_path, follow):
    log, records = tmp_path / "rank0.jsonl", training([1, 7])
    write_log(log, records[:4])
    job = follow(tmp_path)
    until_peaks(job, {0: 1})
    log.rename(tmp_path / "rank0.jsonl.1")
    write_log(log, records[4:])
    until_peaks(job, {0: 7})
    job.finish()
    assert (len(job.result().ranks), job.result().anomalies) == (1, {})


def test_a_file_that_was_unreadable_is_tried_again_when_it_changes(tmp_path, follow):
    log = write_log(tmp_path / "rank0.jsonl", [{"ev": "header", "version": 99}])
    job = follow(tmp_path / "rank*")
    wait_for(lambda: job.poll() is None or job.result().unreadable)
    write_training(log, [5])
    until_peaks(job, {0: 5})
    assert job.result().unreadable == []


def test_an_idle_job_ends_with_the_table_and_an_empty_one_with_a_line(tmp_path):
    empty = cli("tail", tmp_path, "--idle-timeout", "0")
    assert (empty.status, "holds no trace" in empty.err) == (1, True)
    write_training(tmp_path / "rank3.jsonl", [MIB])
    assert "Worst: rank 3" in cli("tail", tmp_path, "--idle-timeout", "0").out


@pytest.mark.parametrize("flags", [("--every-events", 5), ("--hparam", "a=1")])
def test_options_that_would_do_nothing_are_wrong_usage(tmp_path, flags):
    assert cli("tail", tmp_path, *flags).status == 2


def test_a_round_that_is_broken_off_goes_on_with_the_next_rank(tmp_path, follow, monkeypatch):
    monkeypatch.setattr("streamprof.pipeline.follow.job._ROUND_SECONDS", 0)
    monkeypatch.setattr("streamprof.pipeline.follow.job._LEAST_TURN", 60)
    for rank in range(3):
        tensor = {"ev": "produce", "t": 1, "id": 1, "size": rank + 1}
        append(tmp_path / f"rank{rank}.jsonl", [tensor])
    job = follow(tmp_path)

    def peaks_after_a_poll():
        job.poll()
        return [row.peak_bytes for row in job.result().ranks]

    assert [peaks_after_a_poll() for _ in range(3)] == [[1], [1, 2], [1, 2, 3]]

    # An idle timeout must not take the quiet rest of a round for a quiet job.
    append(tmp_path / "rank0.jsonl", [{"ev": "release", "t": 2, "id": 1}])
    assert [job.poll() for _ in range(3)] == [True, True, False]


def test_while_reading_is_pressed_bytes_stay_current_and_digests_wait(
    tmp_path, follow, monkeypatch
):
    monkeypatch.setattr("streamprof.pipeline.follow.job._ROUND_SECONDS", 0)
    monkeypatch.setattr("streamprof.pipeline.follow.job._LEAST_TURN", 60)
    monkeypatch.setattr("streamprof.pipeline.follow.job._LEAST_DIGEST_SECONDS", 600)
    monkeypatch.setattr("streamprof.pipeline.follow.job._PRESSED_SECONDS", 600)
    (tmp_path / "rank0.jsonl").write_bytes(log_bytes([{"ev": "step", "t": 0, "step": 0}]))
    job = follow(tmp_path)
    for number in (1, 2):
        append(tmp_path / "rank0.jsonl", [{"ev": "produce", "t": 1, "id": number, "size": 8}])
        job.poll()
        (rank,) = job.result().ranks
        assert (rank.peak_bytes, job.file_of(rank).is_stale) == (8 * number, number == 2)

    monkeypatch.setattr("streamprof.pipeline.follow.job._PRESSED_SECONDS", 0)
    job.result()
    assert not job.file_of(rank).is_stale
