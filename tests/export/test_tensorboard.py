import json
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import pytest

from streamprof.readers.tensorboard.records import masked_checksum, read_records
from streamprof.snapshot.anomalies import Anomalies
from tests.compare.many_logs import MIB, SAMPLE_FOLDERS, training, write_training
from tests.support import cli, cli_process, log_bytes, wait_for, write_log

EVERY_SESSION = {
    "startIndex": 0,
    "sliceSize": 1000,
    "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"],
}
EXPERIMENT = "_hparams_/experiment"


def export(source, folder, *flags):
    return cli("export", source, "--to", "tensorboard", "-o", folder, "--json", *flags).json


def series(folder):
    """Each tag's steps and values, over all the event files below `folder`."""
    found = {}
    for path in sorted(folder.rglob("*tfevents*")):
        for event in read_records(path, Anomalies()):
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def sessions(folder):
    return {run["name"]: run for run in cli("runs", folder, "--json").json["sessions"]}


@contextmanager
def real_tensorboard(folder, fast):
    """Yields a function that asks the HParams API."""
    pytest.importorskip("tensorboard")
    log = folder.with_suffix(".stderr")
    flags = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0", "--load_fast", fast]
    with log.open("wb") as stderr:
        server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stderr=stderr)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def address():
        assert server.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+/", log.read_text())

    def ask(route, question):
        request = urllib.request.Request(
            f"{url}data/plugin/hparams/{route}",
            json.dumps(question).encode(),
            {"Content-Type": "application/json"},
        )
        with direct.open(request, timeout=60) as response:
            return json.load(response)

    try:
        url = wait_for(address)[0]
        yield ask
    finally:
        server.terminate()
        server.wait()


def listed(ask, is_loaded):
    """The groups and the sessions by name, once TensorBoard has read them."""

    def look():
        groups = {g["name"]: g for g in ask("session_groups", EVERY_SESSION)["sessionGroups"]}
        runs = {run["name"]: run for group in groups.values() for run in group["sessions"]}
        return is_loaded(runs) and (groups, runs)

    return wait_for(look)


def metrics(session):
    return {value["name"]["tag"]: value["value"] for value in session["metricValues"]}


def test_the_checksum_is_masked_crc32c():
    assert masked_checksum(b"123456789") == 0xC78AB0E5


@pytest.mark.parametrize("fast", ["false", "true"])
def test_a_real_tensorboard_lists_the_exported_sessions(tmp_path, fast):
    logs, out = tmp_path / "logs", tmp_path / "board"
    small = {"batch": 8, "dtype": "bf16", "remat": False, "adam": {"decay": 0}, "note": ""}
    start = {"hparams": small, "group_name": "small", "start_time_secs": 1700000000}
    links = {"model_uri": "file:///model", "monitor_url": "http://127.0.0.1/run"}
    end = {"status": "success", "end_time_secs": 1700000060}
    write_training(logs / "a.jsonl", [2 * MIB, 5 * MIB, 3 * MIB], start=start | links, end=end)
    write_training(logs / "b.jsonl", [7 * MIB], start=start, end="failure")
    export(logs, out)
    later = training([MIB], start={"group_name": ""})
    later.append({"ev": "reserved", "t": 300, "device": "cuda:0", "bytes": 20 * MIB})
    export(write_log(tmp_path / "c.jsonl", later), out, "--hparam", "layers=12")

    def is_loaded(runs):
        whole = len(runs) == 3 and all(len(metrics(run)) >= 3 for run in runs.values())
        return whole and "UNKNOWN" not in runs["a"]["status"] + runs["b"]["status"]

    with real_tensorboard(out, fast) as ask:
        groups, runs = listed(ask, is_loaded)
        experiment = ask("experiment", {"experimentName": ""})
        name = {"tag": "memory/step_peak_mib"}
        steps = ask("metric_evals", {"sessionName": "a", "metricName": name})

    assert {name: [s["name"] for s in g["sessions"]] for name, g in groups.items()} == {
        "small": ["a", "b"],
        "c": ["c"],
    }
    flat = {"batch": 8, "dtype": "bf16", "remat": False, "adam.decay": 0, "note": ""}
    assert (groups["small"]["hparams"], groups["c"]["hparams"]) == (flat, {"layers": 12})
    assert [runs[name]["status"][7:] for name in "abc"] == ["SUCCESS", "FAILURE", "UNKNOWN"]
    facts = ("modelUri", "monitorUrl", "startTimeSecs", "endTimeSecs")
    assert [runs["a"][key] for key in facts] == [*links.values(), 1700000000, 1700000060]
    assert metrics(runs["a"]) == {
        "memory/peak_mib": 6,
        "memory/step_peak_mib": 4,
        "memory/live_mib": 1,
    }
    assert metrics(groups["small"])["memory/peak_mib"] == (6 + 8) / 2
    assert metrics(runs["c"])["memory/reserved_mib"] == 20
    assert [row[1:] for row in steps] == [[0, 3], [1, 6], [2, 4]]
    assert steps[0][0] == pytest.approx(1700000000.001, abs=1e-5)
    assert "streamprof" in experiment["description"]
    assert {info["name"]: info["type"][10:] for info in experiment["hparamInfos"]} == {
        "batch": "FLOAT64",
        "adam.decay": "FLOAT64",
        "layers": "FLOAT64",
        "dtype": "STRING",
        "note": "STRING",
        "remat": "BOOL",
    }


def test_a_shared_folder_shows_the_trainings_metrics_beside_ours(tmp_path):
    out = tmp_path / "board"
    export(write_training(tmp_path / "early.jsonl", [MIB]), out)
    shutil.copytree(SAMPLE_FOLDERS / "hparams_inferred", out, dirs_exist_ok=True)
    theirs = {path: path.read_bytes() for path in out.glob("run_*/**/*tfevents*")}
    log = write_training(tmp_path / "run_a.jsonl", [3 * MIB], start={"hparams": {"batch": 4}})
    assert "No experiment record" in export(log, out)["notes"][0]
    assert {path: path.read_bytes() for path in out.glob("run_?/**/*tfevents*")} == theirs

    with real_tensorboard(out, "false") as ask:
        _, runs = listed(
            ask, lambda r: len(r) == 5 and all(len(metrics(s)) == 3 for s in r.values())
        )
    assert set(metrics(runs["run_a"])) == {"loss", "peak_mib", "undeclared"}
    assert metrics(runs["run_a-memory"])["memory/peak_mib"] == 4


def test_somebody_elses_experiment_record_stays_the_only_one(tmp_path):
    out = shutil.copytree(SAMPLE_FOLDERS / "hparams_logdir", tmp_path / "board")
    (note,) = export(write_training(tmp_path / "new.jsonl", [MIB]), out)["notes"]
    assert "does not declare memory/peak_mib" in note
    assert len(series(out)[EXPERIMENT]) == 1
    assert sessions(out)["new-memory"]["peak_bytes"] == 2 * MIB


def test_no_experiment_record_is_written_next_to_the_trainings_runs_unless_asked(tmp_path):
    out = shutil.copytree(SAMPLE_FOLDERS / "hparams_inferred", tmp_path / "board") / "memory"
    log = write_training(tmp_path / "new.jsonl", [MIB])
    export(log, out)
    assert EXPERIMENT not in series(out)
    export(log, out, "--experiment")
    assert EXPERIMENT in series(out)


def test_the_experiment_record_can_be_declined(tmp_path):
    export(write_training(tmp_path / "a.jsonl", [MIB]), tmp_path / "board", "--no-experiment")
    assert EXPERIMENT not in series(tmp_path / "board")


def test_exporting_a_grown_log_again_replaces_its_session(tmp_path):
    log, out = tmp_path / "a.jsonl", tmp_path / "board"
    export(write_training(log, [MIB], start={}), out)
    export(write_training(log, [MIB, 2 * MIB], start={}, end="success"), out)
    assert {name: run["status"] for name, run in sessions(out).items()} == {"a": "success"}
    assert series(out)["memory/step_peak_mib"] == [(0, 2), (1, 3)]


def test_another_run_of_the_same_name_gets_a_session_of_its_own(tmp_path):
    log, out = tmp_path / "a.jsonl", tmp_path / "board"
    for batch in (1, 2):
        export(write_training(log, [batch * MIB]), out, "--hparam", f"batch={batch}")
    found = {name: (run["hparams"], run["peak_bytes"]) for name, run in sessions(out).items()}
    assert found == {"a": ({"batch": 1}, 2 * MIB), "a-2": ({"batch": 2}, 3 * MIB)}


def test_a_long_run_keeps_every_step(tmp_path):
    sizes = [(step % 7) * MIB for step in range(9000)]
    export(write_training(tmp_path / "long.jsonl", sizes), tmp_path / "board")
    expected = [(step, 1 + size / MIB) for step, size in enumerate(sizes)]
    assert series(tmp_path / "board")["memory/step_peak_mib"] == expected


def test_a_trace_without_steps_is_one_point_and_the_accelerator_leads(tmp_path):
    records = [
        {"ev": "produce", "t": 0, "id": 1, "size": 9 * MIB},
        {"ev": "produce", "t": 1, "id": 2, "size": 2 * MIB, "device": "cuda:1"},
        {"ev": "release", "t": 2, "id": 2},
    ]
    export(write_log(tmp_path / "a.jsonl", records), tmp_path / "board")
    found = series(tmp_path / "board")
    assert (found["memory/peak_mib"], found["memory/live_mib"]) == ([(0, 2)], [(0, 0)])
    assert found["memory/cpu/peak_mib"] == [(0, 9)]


def test_odd_hyperparameters_and_exact_bytes_survive(tmp_path):
    hparams = {"seed": 2**60 + 1, "dims": [1, 2], "unset": None, "名前": "é", "batch": 1}
    log = write_training(tmp_path / "a.jsonl", [2**34 + 1], start={"hparams": hparams})
    export(log, tmp_path / "board", "--hparam", "batch=2")
    run = sessions(tmp_path / "board")["a"]
    assert run["hparams"] == {"seed": str(2**60 + 1), "dims": "[1,2]", "名前": "é", "batch": 2}
    assert run["peak_bytes"] == 2**34 + 1 + MIB


def test_repairs_and_unreadable_files_are_reported_and_the_rest_is_exported(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "board"
    write_training(logs / "good.jsonl", [MIB])
    (logs / "cut.jsonl").write_bytes(log_bytes(training([MIB, MIB]))[:-9])
    (logs / "junk.jsonl").write_bytes(b"\x01\x02 nothing")
    result = export(logs, out)
    assert result["sessions"] == ["cut", "good"]
    assert result["anomalies"] == {"cut_line": 1, "unreadable_file": 1}
    assert series(out)["memory/input_repairs"] == [(1, 1)]
    assert cli("runs", out, "--json").json["anomalies"] == {"cut_line": 1}
    assert cli("export", logs, "--to", "tensorboard", "-o", out, "--strict").status == 1


def test_a_file_in_the_folders_place_is_one_line(tmp_path):
    log, taken = write_training(tmp_path / "a.jsonl", [MIB]), tmp_path / "taken"
    taken.write_text("mine")
    assert "cannot write" in cli("export", log, "--to", "tensorboard", "-o", taken).error
    assert taken.read_text() == "mine"


def test_standard_input_is_exported_without_importing_tensorboard(tmp_path):
    blocker = tmp_path / "tensorboard.py"
    blocker.write_text("raise SystemExit('imported')")
    arguments = ("export", "-", "--to", "tensorboard", "-o", "board", "--json")
    done = cli_process(*arguments, stdin=log_bytes(training([MIB])), cwd=tmp_path)
    assert done.json["sessions"] == ["stdin"]


@pytest.mark.parametrize("start", [None, {"hparams": {"batch": 1, "kept": True}}])
def test_hparams_are_laid_over_an_exported_logs_own(tmp_path, start):
    log, out = write_training(tmp_path / "a.jsonl", [MIB], start=start), tmp_path / "b.jsonl"
    assert cli("export", log, "--to", "log", "-o", out, "--hparam", "batch=4").status == 0
    own = start["hparams"] if start else {}
    assert cli("replay", out, "--json").json["session"]["hparams"] == own | {"batch": 4}
    assert out.read_text().count("session_start") == 1
