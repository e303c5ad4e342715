import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from urllib.request import urlopen

import pytest

from streamprof import Collector
from streamprof.pipeline.follow.job import JobFollower
from streamprof.pipeline.follow.log import Follower
from streamprof.render.data.metrics import metrics_text
from streamprof.render.text.live_view import status_line
from tests.compare.many_logs import MIB, training, write_training
from tests.findings.story import loop
from tests.pipeline.test_follow_job import append
from tests.support import ROOT, STREAMPROF, cli, cli_process, wait_for, write_log

PROMISE = {"heartbeat_secs": 0.05}
HEARTBEAT = [{"ev": "heartbeat"}]


@pytest.fixture
def follow(monkeypatch):
    for name in ("SCAN_SECONDS", "GONE_SECONDS"):
        monkeypatch.setattr(f"streamprof.pipeline.follow.job.{name}", 0)
    started = []

    def start(path):
        kind = JobFollower if path.is_dir() else Follower
        started.append(kind(str(path), lambda *_: Collector(), print))
        return started[-1]

    yield start
    for followed in started:
        followed.finish()


def when(followed, holds):
    def answer():
        followed.poll()
        return result if holds(result := followed.result()) else None

    return wait_for(answer)


def when_in(followed, status):
    return when(followed, lambda result: result.status == status)


def gauges(result):
    lines = metrics_text(result).decode().splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name.removeprefix("streamprof_"): float(value) for name, value in pairs}


def test_a_log_goes_through_its_states_and_keeps_its_figures_when_silent(tmp_path, follow):
    log = tmp_path / "log"
    follower = follow(log)
    assert when_in(follower, "waiting").activity.age_secs is None
    write_log(log, [*training([MIB], header=PROMISE), {"ev": "scope", "t": 999, "name": "save"}])
    silent = when_in(follower, "silent")
    assert (silent.activity.open_scope, silent.devices["cuda:0"].live_bytes) == ("save", MIB)
    assert "SILENT" in status_line(silent)
    assert gauges(silent)['status{status="silent"}'] == 1
    append(log, [{"ev": "session_end", "t": 999, "status": "failure"}])
    assert when_in(follower, "failed").activity is None


def test_a_slow_step_is_not_called_dead(tmp_path, follow):
    log = write_training(tmp_path / "log", [MIB], header=PROMISE)
    follower, states = follow(log), set()
    for _ in range(30):
        time.sleep(0.02)
        append(log, HEARTBEAT)
        follower.poll(60)
        states.add(follower.state())
    assert states == {"running"}
    assert follower.activity().age_secs >= 0.5 > follower.activity().quiet_secs


def test_without_heartbeats_an_old_log_has_its_age_alone(tmp_path, follow):
    log = write_training(tmp_path / "log", [MIB])
    os.utime(log, (time.time() - 420,) * 2)
    result = when_in(follow(log), "running")
    assert 420 <= gauges(result)["last_event_age_seconds"] < 540
    assert re.search(r"\| last event [^,]* ago$", status_line(result))


def test_a_log_whose_writer_died_long_ago_is_silent_at_once(tmp_path, follow):
    log = write_training(tmp_path / "log", [MIB], header={"heartbeat_secs": 2})
    os.utime(log, (time.time() - 420,) * 2)
    follower = follow(log)
    follower.poll(60)
    assert follower.state() == "silent"


def test_catching_up_counts_the_rotated_parts_too(tmp_path, follow):
    records = training([MIB] * 30_000, start={})
    write_log(tmp_path / "log.1", records[:45_000])
    follower, shares = follow(write_log(tmp_path / "log", records[45_000:])), []
    while follower.state() != "running":
        follower.poll(0.0001)
        shares += [follower.activity().progress] * (follower.state() == "catching_up")
    assert shares == sorted(shares)
    assert shares[0] < 0.3
    assert shares[-1] > 0.7


def rank_log(path, rank, size, began, world_size=2, end=None):
    header, start = {"rank": rank, "world_size": world_size}, {"start_time_secs": began}
    return write_training(path, [size], header=header, start=start, end=end)


def peaks(result):
    return {rank.rank: rank.peak_bytes - MIB for rank in result.ranks}


def test_ranks_that_are_rerun_or_deleted_leave_the_view(tmp_path, follow):
    rank_log(tmp_path / "a.jsonl", 0, 5, 100, end="success")
    rank_log(tmp_path / "b.jsonl", 1, 6, 100)
    job = follow(tmp_path)
    when(job, lambda result: [rank.state for rank in result.ranks] == ["ended", "running"])
    rank_log(tmp_path / "a.jsonl", 0, 77, 200)
    when(job, lambda result: peaks(result) == {0: 77, 1: 6})
    (tmp_path / "b.jsonl").unlink()
    assert when(job, lambda result: peaks(result) == {0: 77}).missing_ranks == [1]


def test_after_an_elastic_restart_only_the_new_attempt_is_live(tmp_path, follow):
    for rank in range(3):
        rank_log(tmp_path / f"run.rank{rank}.jsonl", rank, 9, 100, world_size=3)
    job = follow(tmp_path)
    when(job, lambda result: len(result.ranks) == 3)
    for rank in range(2):
        rank_log(tmp_path / f"run.rank{rank}.restart1.jsonl", rank, 4, 200, end="success")
    result = when_in(job, "ended")
    assert (peaks(result), result.anomalies) == ({0: 4, 1: 4}, {})
    assert gauges(result)['peak_bytes{device="cuda:0",rank="0"}'] == MIB + 4
    wait_for(lambda: job.poll() is None or job.ended)  # though the killed ranks never ended
    assert len(job.whole().ranks) == 5


def test_reserved_bytes_mean_the_same_for_a_log_and_a_folder(tmp_path, follow):
    totals = [{"ev": "reserved", "t": 300, "device": "cuda:0", "bytes": n * MIB} for n in (9, 4)]
    log = write_log(tmp_path / "rank0.jsonl", training([MIB]) + totals)
    for path, labels in ((log, '{device="cuda:0"}'), (tmp_path, '{device="cuda:0",rank="0"}')):
        found = gauges(when_in(follow(path), "running"))
        assert found[f"reserved_bytes{labels}"] == 4 * MIB
        assert found[f"peak_reserved_bytes{labels}"] == 9 * MIB


def test_a_rank_whose_earlier_parts_are_all_gone_makes_the_job_incomplete(tmp_path):
    write_training(tmp_path / "rank0.jsonl", [1] * 6, header={"rank": 0})
    write_log(tmp_path / "rank1.jsonl", training([1] * 6)[10:])
    for command in (["ranks"], ["tail", "--idle-timeout", "0"]):
        result = cli(*command, tmp_path, "--json").json
        assert (result["complete"], result["anomalies"]) == (False, {"missing_part": 1})


def test_exec_runs_once_for_each_finding_silence_and_failure(tmp_path):
    name = "$(touch hacked); `touch hacked`"
    story = loop(8, lambda story, _: story.new(MIB, name))
    log, told = tmp_path / "log", tmp_path / "told"
    write_log(log, [{"ev": "header", "version": 1, **PROMISE}])
    first = story.write(tmp_path / "first").read_bytes()
    log.write_bytes(log.read_bytes() + first)

    def alerts():
        return [json.loads(line) for line in told.read_text().splitlines()] if told.exists() else []

    command = [*STREAMPROF, "tail", log, "--json", "--exec", "cat >> told; echo noise"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as tail:
        wait_for(lambda: len(alerts()) == 2)
        for _ in range(4):
            story.train()
            story.new(MIB, name)
        story.end("failure")
        with log.open("ab") as file:
            file.write(story.write(tmp_path / "all").read_bytes()[len(first) :])
        assert json.loads(tail.communicate(timeout=60)[0])["status"] == "failed"
    by_event = {alert["event"]: alert for alert in alerts()}
    assert (len(alerts()), set(by_event)) == (3, {"finding", "silence", "failure"})
    assert by_event["finding"]["finding"]["scope"] == name
    assert not (tmp_path / "hacked").exists()


def test_exec_names_the_rank_and_a_failing_command_is_a_warning(tmp_path):
    job, told = tmp_path / "job", tmp_path / "told"
    rank_log(job / "a.jsonl", 0, 1, 100, end="success")
    rank_log(job / "b.jsonl", 1, 1, 100, end="failure")
    done = cli_process("tail", job, "--exec", f"cat >> {told}; exit 7")
    assert (done.status, "exited with status 7" in done.err) == (0, True)
    alert = json.loads(told.read_text())
    assert (alert["event"], alert["rank"]) == ("failure", 1)


def test_a_killed_writer_is_silent_in_the_folder_and_the_final_answer(tmp_path):
    log = write_training(tmp_path / "log", [MIB], header=PROMISE)
    assert (
        cli("tail", log, "--idle-timeout", "400ms", "-o", tmp_path, "--json").json["status"]
        == "silent"
    )
    assert json.loads((tmp_path / "latest.json").read_text())["status"] == "silent"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_finished_log_stays_served_on_a_terminal_only(tmp_path):
    log = write_training(tmp_path / "log", [MIB], end="success")
    assert cli_process("tail", log, "--serve", "--port", "0").status == 0
    ours, theirs = pty.openpty()
    command = [*STREAMPROF, "tail", log, "--serve", "--port", "0"]
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, text=True) as tail:
        url = next(line for line in tail.stderr if "still serving" in line).split()[4].rstrip(";")
        with urlopen(f"{url}snapshot.json") as reply:
            assert json.load(reply)["status"] == "ended"
        tail.send_signal(signal.SIGINT)
        assert tail.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_the_alert_rules_pass_promtool_and_cite_only_real_gauges(tmp_path, follow):
    folder = ROOT / "examples" / "prometheus"
    story = loop(8, lambda story, _: story.new(MIB, "kept"))
    write_log(tmp_path / "rank0.jsonl", [{"ev": "device", "device": "cuda:0", "capacity": 2**30}])
    with (tmp_path / "rank0.jsonl").open("ab") as file:
        file.write(story.write(tmp_path / "rest").read_bytes())
    (tmp_path / "rest").unlink()
    served = {name.partition("{")[0] for name in gauges(when_in(follow(tmp_path), "running"))}
    assert set(re.findall(r"streamprof_(\w+)", (folder / "alerts.yml").read_text())) <= served
    if shutil.which("promtool") is None:
        pytest.skip("promtool is not installed")
    for arguments in (["check", "rules", "alerts.yml"], ["test", "rules", "alerts_test.yml"]):
        subprocess.run(["promtool", *arguments], cwd=folder, check=True)
