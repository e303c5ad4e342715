import csv
import json
import shutil
import struct

import pytest

from streamprof.readers.tensorboard import messages
from streamprof.readers.tensorboard.records import framed
from tests.compare.many_logs import MIB, SAMPLE_FOLDERS, training, write_training
from tests.support import cli, write_log


def runs(*arguments):
    return cli("runs", *arguments, "--json").json


def names(result):
    return [run["name"] for run in result["sessions"]]


def trial(folder, name, size, end="success", group="", **hparams):
    """Its peak is `size` and one MiB of weights."""
    start = {"hparams": hparams, "group_name": group}
    return write_training(folder / f"{name}.jsonl", [size], start=start, end=end)


@pytest.fixture
def sweep(tmp_path):
    for batch in (2, 4, 16):
        trial(tmp_path, f"b{batch}", batch * 3 * MIB, batch=batch, dtype="bf16")
    return tmp_path


@pytest.fixture
def event_file(tmp_path):
    shutil.copytree(SAMPLE_FOLDERS / "hparams_inferred", tmp_path, dirs_exist_ok=True)
    return next((tmp_path / "run_a").glob("*tfevents*"))


def test_a_logs_session_appears_in_its_snapshot(tmp_path):
    start = {
        "hparams": {"batch": 8},
        "model_uri": "file:///model",
        "monitor_url": "http://127.0.0.1/run",
        "group_name": "small",
        "start_time_secs": 5.0,
    }
    end = {"status": "failure", "end_time_secs": 9.0}
    ended = write_training(tmp_path / "a", [1], start=start, end=end)
    assert cli("replay", ended, "--json").json["session"] == start | end
    killed = write_training(tmp_path / "b", [1], start=start)
    assert cli("replay", killed, "--json").json["session"]["status"] == "unknown"


@pytest.mark.parametrize("folder", ["hparams_logdir", "hparams_inferred"])
def test_the_sample_folders_read_as_tensorboard_reads_them(folder):
    def metrics(owner):
        pairs = ((m["name"]["group"], m["name"]["tag"], m["value"]) for m in owner["metricValues"])
        return {f"{group}/{tag}".lstrip("/"): value for group, tag, value in pairs}

    answers = json.loads((SAMPLE_FOLDERS / f"{folder}.expected.json").read_text())
    groups = answers["session_groups"]["response"]["sessionGroups"]
    result = runs(SAMPLE_FOLDERS / folder)
    assert result["anomalies"] == {}
    assert [(g["name"], g["hparams"], g["sessions"], g["metrics"]) for g in result["groups"]] == [
        (g["name"], g["hparams"], [s["name"] for s in g["sessions"]], metrics(g)) for g in groups
    ]
    theirs = [session for group in groups for session in group["sessions"]]
    for run, session in zip(result["sessions"], theirs, strict=True):
        assert f"STATUS_{run['status'].upper()}" == session["status"]
        assert run["metrics"] == metrics(session)
        assert run["start_time_secs"] == session["startTimeSecs"]
        assert (run["end_time_secs"] or 0) == session["endTimeSecs"]
        assert run["peak_bytes"] == metrics(session)["peak_mib"] * MIB


@pytest.mark.parametrize("kept", [3, 12, 20])
def test_a_cut_last_record_is_counted_and_the_earlier_ones_are_kept(tmp_path, event_file, kept):
    with event_file.open("ab") as file:
        file.write(framed(messages.scalars_event(0, 9, {"peak_mib": 1}))[:kept])
    result = runs(tmp_path)
    assert (result["anomalies"], result["complete"]) == ({"cut_record": 1}, False)
    assert result["sessions"][0]["metrics"]["peak_mib"] == 1234.56787109375
    assert cli("runs", tmp_path, "--strict").status == 1


@pytest.mark.parametrize(("damaged", "last"), [(15, 2), (0, 1234.56787109375)])
def test_a_bad_checksum_is_counted_and_only_a_bad_length_ends_the_file(
    tmp_path, event_file, damaged, last
):
    records = bytearray(framed(*(messages.scalars_event(0, 9, {"peak_mib": v}) for v in (1, 2))))
    records[damaged] ^= 1
    event_file.write_bytes(event_file.read_bytes() + records)
    result = runs(tmp_path)
    assert result["anomalies"] == {"bad_checksum": 1}
    assert result["sessions"][0]["metrics"]["peak_mib"] == last


def test_the_first_session_record_and_the_last_scalar_win(tmp_path, event_file):
    def tensor(tag, number, **more):
        value = {"dtype": 2, "tensor_content": struct.pack("<d", number)}
        return messages.Event(summary={"value": [{"tag": tag, "tensor": value, **more}]})

    event_file.with_name("events.out.tfevents.1800000000.host").write_bytes(
        framed(
            messages.hparams_event(0, messages.START_TAG, start={"group_name": "second"}),
            messages.hparams_event(0, messages.END_TAG, end={"status": 2}),
            messages.scalars_event(0, 0, {"undeclared": 5}),
            tensor("exact", 0.3, metadata={"plugin_data": {"plugin_name": "scalars"}}),
            tensor("exact", 0.1),
            tensor("no_plugin", 1),
        )
    )
    run = runs(tmp_path)["sessions"][0]
    assert (run["status"], run["hparams"]["batch"]) == ("success", 32)
    assert (run["metrics"]["undeclared"], run["metrics"]["exact"]) == (5, 0.1)
    assert "no_plugin" not in run["metrics"]


def test_another_scalar_can_stand_for_the_peak():
    folder = SAMPLE_FOLDERS / "hparams_logdir"
    assert runs(folder, "--peak-metric", "undeclared")["sessions"][0]["peak_bytes"] == 7
    assert "nope" in cli("runs", folder, "--peak-metric", "nope").error


def test_sessions_group_by_name_and_an_empty_name_stands_alone(tmp_path):
    for name, size, group in (("a", 1, "g"), ("b", 2, ""), ("c", 3, "g"), ("d", 4, "")):
        trial(tmp_path, name, size, group=group)
    groups = [(g["name"], g["sessions"], g["peak_bytes"] - MIB) for g in runs(tmp_path)["groups"]]
    assert groups == [("g", ["a", "c"], 3), ("b", ["b"], 2), ("d", ["d"], 4)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "b2 b4 b16 odd"),
        (["--sort", "-peak"], "b16 b4 b2 odd"),
        (["--sort", "status", "--sort", "-batch"], "odd b16 b4 b2"),
        (["--sort", "-batch"], "b16 b4 b2 odd"),
        (["--where", "batch>=4"], "b4 b16"),
        (["--where", "peak < 13MiB", "--where", "status=success"], "b2"),
        (["--where", "dtype!=bf*"], "odd"),
        (["--where", "remat=True"], "odd"),
        (["--where", "batch=3"], ""),
    ],
)
def test_sessions_are_filtered_and_sorted(sweep, flags, expected):
    trial(sweep, "odd", 1, end="failure", dtype="f32", remat=True)
    assert names(runs(sweep, *flags)) == expected.split()
    assert cli("runs", sweep, *flags).status == 0


@pytest.mark.parametrize(
    "flags", [("--sort", "bach"), ("--where", "batch"), ("--where", "peak<x"), ("--fit", "x")]
)
def test_a_mistyped_column_is_wrong_usage(sweep, flags):
    assert cli("runs", sweep, *flags).status == 2


def test_csv_and_text_keep_names_as_text(tmp_path):
    trial(tmp_path, "a", 5, status="=1+1", note="[red]\x1b[2J")
    (row,) = csv.DictReader(cli("runs", tmp_path, "--csv").out.splitlines())
    assert (row["status"], row["hparams.status"]) == ("success", "'=1+1")
    assert row["peak_bytes"] == str(MIB + 5)
    assert "[red]\\x1b[2J" in cli("runs", tmp_path).out


@pytest.mark.parametrize(("capacity", "largest"), [(301 * MIB, 100), (301 * MIB - 1, 99)])
def test_the_largest_value_that_fits_is_exact_to_the_byte(sweep, capacity, largest):
    (fit,) = runs(sweep, "--capacity", capacity)["fits"]
    assert (fit["hparam"], fit["largest_value"], fit["extrapolated"]) == ("batch", largest, True)
    assert fit["coefficients"] == pytest.approx([MIB, 3 * MIB])
    assert (fit["model"], fit["r_squared"], fit["quality"]) == ("linear", 1, "good")
    assert f"fits 301 MiB: {largest} " in cli("runs", sweep, "--capacity", capacity).out


def test_runs_that_were_cut_short_do_not_bend_the_fit(sweep):
    trial(sweep, "failed", MIB, end="failure", batch=128, dtype="bf16")
    trial(sweep, "killed", MIB, end=None, batch=256, dtype="bf16")
    records = training([MIB], start={"hparams": {"batch": 64, "dtype": "bf16"}})
    write_log(sweep / "oom.jsonl", [*records, {"ev": "oom", "t": 300, "device": "cuda:0"}])
    (fit,) = runs(sweep, "--capacity", "301MiB")["fits"]
    assert (fit["points"], fit["largest_value"]) == (3, 100)
    assert "3 sessions" in fit["cautions"][0]
    assert "batch = 64 ran out" in fit["cautions"][1]


def test_a_peak_that_grows_with_the_square_is_fitted_as_such(tmp_path):
    for length in (128, 256, 512, 1024):
        trial(tmp_path, f"n{length}", 64 * length**2, length=length)
    (fit,) = runs(tmp_path, "--capacity", MIB + 64 * 3000**2)["fits"]
    assert (fit["model"], fit["largest_value"]) == ("quadratic", 3000)


@pytest.mark.parametrize(
    ("sizes", "capacity", "quality", "largest"),
    [
        ((1, 9, 3), "1GiB", "poor", 1020),
        ((1, 2), "1GiB", "untested", 1023),
        ((3, 2, 1), "1GiB", "good", None),
        ((2, 2, 2), "1GiB", "good", None),
        ((1, 2, 3), "1.5MiB", "good", None),
    ],
)
def test_a_fit_says_when_it_is_weak_or_has_no_answer(tmp_path, sizes, capacity, quality, largest):
    for batch, size in enumerate(sizes, start=1):
        trial(tmp_path, f"b{batch}", size * MIB, batch=batch)
    (fit,) = runs(tmp_path, "--capacity", capacity)["fits"]
    assert (fit["quality"], fit["largest_value"]) == (quality, largest)
    assert bool(fit["cautions"]) == (largest is None)


def test_a_grid_is_fitted_one_line_at_a_time(tmp_path):
    for batch in (1, 2, 4):
        for width in (1, 5):
            name = f"b{batch}w{width}"
            trial(tmp_path, name, batch * width * MIB, batch=batch, width=width, out=name)
    unchosen = runs(tmp_path, "--capacity", "101MiB")
    assert unchosen["fits"] == []
    assert "--fit" in unchosen["notes"][0]
    fits = runs(tmp_path, "--capacity", "101MiB", "--fit", "batch")["fits"]
    assert [(f["fixed"], f["largest_value"]) for f in fits] == [
        ({"width": 1}, 100),
        ({"width": 5}, 20),
    ]


def test_a_log_and_its_own_export_count_once(sweep):
    assert cli("export", sweep, "--to", "tensorboard", "-o", sweep / "board").status == 0
    assert names(runs(sweep)) == ["board/b2", "board/b4", "board/b16"]


def test_a_broken_trace_is_an_anomaly_and_a_settings_file_is_not(sweep):
    (sweep / "hparams.yaml").write_text("batch: 2\n")
    (sweep / "b32.jsonl").write_bytes(b"\x01\x02")
    result = runs(sweep)
    assert [file["file"] for file in result["unreadable"]] == ["b32.jsonl"]
    assert result["notes"] == ["Passed over 1 other file: hparams.yaml"]


def test_a_folder_without_sessions_is_one_line(tmp_path):
    assert "holds no trace" in cli("runs", tmp_path).error
    (tmp_path / "events.out.tfevents.1.host").write_bytes(framed(messages.version_event(1)))
    assert "HParams session" in cli("runs", tmp_path).error


@pytest.mark.parametrize(
    "flags", [("--where", "batch=>4"), ("--where", "batch>four"), ("--fit", "status")]
)
def test_a_mistyped_question_is_wrong_usage_and_not_an_empty_answer(sweep, flags):
    assert cli("runs", sweep, *flags).status == 2


def test_the_fit_takes_a_key_as_the_other_options_do(sweep):
    (fit,) = runs(sweep, "--fit", "hparams.batch", "--capacity", "100MiB")["fits"]
    assert fit["largest_value"] == 33


def test_a_log_that_is_cut_off_does_not_bend_the_fit(tmp_path):
    for batch in (2, 4):
        trial(tmp_path, f"b{batch}", batch * 3 * MIB, end=None, batch=batch)
    cut = trial(tmp_path, "b16", 48 * MIB, end=None, batch=16)
    cut.write_bytes(cut.read_bytes().partition(b'"out"')[0])
    assert runs(tmp_path, "--capacity", "100MiB")["fits"][0]["largest_value"] == 33


def test_an_exported_session_never_gives_another_devices_peak(tmp_path):
    records = [*training([MIB]), {"ev": "produce", "t": 300, "id": 7, "size": 77}]
    log = write_log(tmp_path / "run.jsonl", records)
    assert cli("export", log, "--to", "tensorboard", "-o", tmp_path / "board").status == 0

    def peaks(folder, device):
        return [run["peak_bytes"] for run in runs(folder, "--device", device)["sessions"]]

    assert peaks(tmp_path, "cpu") == [77]
    assert peaks(tmp_path / "board", "cpu") == [None]
    assert peaks(tmp_path / "board", "cuda") == [2 * MIB]


@pytest.mark.parametrize(
    ("session", "cut", "status", "verdict"),
    [
        ({}, 0, "success", 0),
        ({}, 5, "unknown", 1),
        ({"start": {}}, 0, "unknown", 1),
        ({"end": "failure"}, 0, "failure", 1),
    ],
)
def test_adding_hyperparameters_does_not_change_whether_a_run_is_whole(
    tmp_path, session, cut, status, verdict
):
    log, copy = write_training(tmp_path / "run.jsonl", [MIB], **session), tmp_path / "copy.zst"
    log.write_bytes(log.read_bytes()[: -cut or None])
    assert cli("export", log, "--to", "log", "-o", copy, "--hparam", "batch=2").status == 0
    found = cli("replay", copy, "--json").json["session"]
    assert (found["hparams"], found["status"]) == ({"batch": 2}, status)
    assert {cli("check", file, "--max-peak", "1GiB").status for file in (log, copy)} == {verdict}


def test_an_export_and_its_json_do_not_share_standard_output(sweep):
    assert cli("export", sweep / "b2.jsonl", "--to", "log", "-o", "-", "--json").status == 2


@pytest.mark.parametrize(
    ("each", "largest", "caution"),
    [(2**10, None, "cannot tell"), (2**17, 7392, "upper bound"), (10 * MIB, 92, None)],
)
def test_peaks_that_hardly_grow_are_not_extrapolated_far(tmp_path, each, largest, caution):
    for batch in (32, 64, 128):
        trial(tmp_path, f"b{batch}", 99 * MIB + batch * each, batch=batch)
    (fit,) = runs(tmp_path, "--capacity", "1GiB")["fits"]
    assert fit["largest_value"] == largest
    assert [caution in text for text in fit["cautions"]] == [True] * bool(caution)
