"""`diagnose`, `diff` and `check`, as a user runs them."""

import json

import pytest

from streamprof.compare.diff import diff_holdings
from streamprof.events import DeviceInfo, Frame, SessionStart, Stack
from streamprof.findings.diagnosis import Conclusion
from streamprof.pipeline.questions import figures, new_collector
from streamprof.snapshot.holdings import Holdings
from tests.findings.story import GIB, MIB, Story, loop
from tests.support import ROOT, cli, sample
from tests.test_docs import blocks


def run(tmp_path, name, attention, device="cuda:0", first_step=0):
    """A peak of 10 MiB of weights, 5 MiB in `mlp`, and `attention` bytes."""
    story = Story()
    story.ids = 100 * first_step
    story.events.append(Stack(1, (Frame("forward", "model.py", 7),)))
    story.new(10 * MIB, category="parameter", device=device)
    step = f"ProfilerStep#{first_step}"
    story.new(5 * MIB, f"{step}/mlp", category="activation", device=device)
    story.new(attention, f"{step}/attn", category="activation", stack=1, device=device)
    return story.write(tmp_path / name)


def leaking(tmp_path):
    return loop(20, lambda story, _: story.new(MIB, "metrics")).write(tmp_path / "leak.jsonl")


def saved(path):
    copy = path.with_suffix(".json")
    copy.write_text(cli("replay", path, "--json").out)
    return copy


def test_diagnose_prints_the_cause_the_evidence_and_one_thing_to_try(tmp_path):
    out = cli("diagnose", leaking(tmp_path), "--capacity", "1GiB").out
    for words in ("Leak of 1.00 MiB a step on cuda:0, from metrics", "937 more steps", "Try: "):
        assert words in out


def test_findings_are_ranked_by_bytes(tmp_path):
    story = loop(8, lambda story, _: story.new(4096, "metrics"))
    story.new(64 * MIB, unpadded=MIB)
    findings = cli("diagnose", story.write(tmp_path / "log"), "--json").json["findings"]
    assert [finding["kind"] for finding in findings] == ["padding", "leak"]


def test_a_saved_snapshot_is_diagnosed_like_its_trace_for_any_capacity(tmp_path):
    log, flags = leaking(tmp_path), ("--capacity", "1GiB", "--json")
    assert cli("diagnose", saved(log), *flags).json == cli("diagnose", log, *flags).json


def test_names_stay_text(tmp_path):
    story = loop(8, lambda story, _: story.new(GIB, "\x1b[2J[red]"))
    log = story.write(tmp_path / "log")
    empty = run(tmp_path, "other", MIB)
    for arguments in (["diagnose", log], ["diff", empty, log], ["check", log, "--max-peak", "1"]):
        out = cli(*arguments).out
        assert "\\x1b[2J[red]" in out
        assert "\x1b" not in out


def test_the_planted_leak_in_a_real_trace_has_its_exact_rate_and_site():
    path = sample("pytorch/trace_cpu_transformer.json.gz")
    (leak,) = cli("diagnose", path, "--json").json["findings"]
    assert (leak["kind"], leak["device"], leak["bytes_per_step"]) == ("leak", "cpu", MIB)
    assert "log_metrics" in leak["scope"]


@pytest.mark.parametrize(
    "name",
    [
        "pytorch/snap_legacy_history.pickle",
        "pytorch/snap_ring_of_one.pickle",
        "pytorch/snap_tiny.pickle",
        "pytorch/snap_train_step.pickle",
        "pytorch/snap_windows.pickle",
        "pytorch/snap_wrapped_derived.pickle",
        "pytorch/trace_cpu_transformer_stack.json.gz",
        "pytorch/trace_gpu_2021_resnet50.json.gz",
        "pytorch/trace_gpu_2022_two_threads.json.gz",
        "pytorch/trace_gpu_2024_forward.json.gz",
        "megengine/convnet_dtr.chrome_timeline.json",
        "mxnet/convnet-1.9.1.profile.json",
        "xla/tf_cpu_bfc.xplane.pb",
        "xla/tpu_capture.xplane.pb",
        "xla/tpu_mlp.hlo.pb",
    ],
)
def test_a_healthy_real_trace_raises_nothing(name):
    assert cli("diagnose", sample(name), "--json").json["findings"] == []


def test_diff_explains_the_change_although_ids_steps_and_the_device_differ(tmp_path):
    before, after = run(tmp_path, "a", 2 * MIB), run(tmp_path, "b", 8 * MIB, "cuda:3", 40)
    diff = cli("diff", saved(before), after, "--json").json["devices"]["cuda:3"]
    assert (diff["before"], diff["after"], diff["change"]) == (17 * MIB, 23 * MIB, 6 * MIB)
    for table, key in (
        ("by_scope", "ProfilerStep#*/attn"),
        ("by_line", "model.py:7 (forward)"),
        ("by_category", "activation"),
    ):
        assert [(row["key"], row["change"]) for row in diff[table]] == [(key, 6 * MIB)]
    assert "17.0 MiB -> 23.0 MiB (+6.00 MiB, +35.3%" in cli("diff", before, after).out


def test_a_run_does_not_differ_from_itself(tmp_path):
    log = run(tmp_path, "a", MIB)
    assert cli("diff", log, log).out.endswith("cuda:0: peak unchanged at 16.0 MiB\n")


@pytest.mark.parametrize(
    ("after", "changes"),
    [
        ({"/ci/m.py:12 (f)": 100, "/ci/m.py:22 (f)": 70}, [("/ci/m.py:22 (f)", 20)]),
        ({"/ci/m.py:10 (f)": 100}, [("/me/m.py:20 (f)", -50)]),
        (
            {"/me/m.py:20 (f)": 50, "/me/m.py:30 (f)": 5},
            [("/me/m.py:10 (f)", -100), ("/me/m.py:30 (f)", 5)],
        ),
    ],
)
def test_lines_are_followed_through_edits_and_into_other_checkouts(after, changes):
    before = Holdings(by_line={"/me/m.py:10 (f)": 100, "/me/m.py:20 (f)": 50})
    rows = diff_holdings(before, Holdings(by_line=after)).by_line
    assert [(row.key, row.change) for row in rows] == changes


def test_diff_says_which_input_is_damaged(tmp_path):
    whole, cut = run(tmp_path, "whole", MIB), run(tmp_path, "cut", MIB)
    cut.write_bytes(cut.read_bytes()[:-9])
    outcome = cli("diff", whole, cut)
    assert f"INCOMPLETE: part of {cut}" in outcome.out
    assert f"warning: {cut}: " in outcome.err
    assert cli("diff", whole, cut, "--strict").status == 1


@pytest.mark.parametrize("form", [lambda path: path, saved], ids=["log", "saved"])
def test_check_passes_at_the_limit_and_exits_3_with_one_sentence_a_byte_below(tmp_path, form):
    path = form(run(tmp_path, "a", 17 * MIB))
    assert cli("check", path, "--max-peak", "32MiB").status == 0
    outcome = cli("check", path, "--max-peak", 32 * MIB - 1)
    (sentence,) = outcome.out.splitlines()
    assert (outcome.status, outcome.err) == (3, "")
    for words in ("33,554,432 bytes", "33,554,431 bytes", "attn", "17.0 MiB"):
        assert words in sentence


def test_check_prints_only_json_when_asked_and_still_exits_3(tmp_path):
    outcome = cli("check", run(tmp_path, "a", MIB), "--max-peak", "1MiB", "--json")
    document = json.loads(outcome.out)
    assert (outcome.status, document["passed"]) == (3, False)
    assert [(b["rule"], b["limit"], b["actual"]) for b in document["breaches"]] == [
        ("max_peak", MIB, 16 * MIB)
    ]


def test_no_leaks_fails_on_a_leak_and_cannot_pass_where_it_could_not_look(tmp_path):
    outcome = cli("check", saved(leaking(tmp_path)), "--no-leaks")
    assert (outcome.status, "metrics" in outcome.out) == (3, True)
    clean = cli("check", loop(20, lambda *_: None).write(tmp_path / "clean"), "--no-leaks")
    assert (clean.status, clean.err) == (0, "")
    short = cli("check", loop(2, lambda *_: None).write(tmp_path / "short"), "--no-leaks")
    assert (short.status, "2 steps" in short.err) == (1, True)
    unmarked = loop(20, lambda *_: None, marks=False).write(tmp_path / "unmarked")
    outcome = cli("check", unmarked, "--no-leaks")
    assert (outcome.status, "no step marks" in outcome.err) == (0, True)
    assert "no loop" in cli("check", run(tmp_path, "once", MIB), "--no-leaks").error


@pytest.mark.parametrize(
    ("tolerance", "status"), [("0", 3), ("9.9%", 3), ("10%", 0), ("2MiB", 0), ("2MB", 3)]
)
def test_a_baseline_allows_its_tolerance_and_no_more(tmp_path, tolerance, status):
    baseline, now = saved(run(tmp_path, "a", 5 * MIB)), run(tmp_path, "b", 7 * MIB)
    outcome = cli("check", now, "--baseline", baseline, "--tolerance", tolerance)
    assert outcome.status == status
    assert ("model.py:7 (forward) grew most, by 2.00 MiB" in outcome.out) == bool(status)


def test_a_check_can_be_kept_to_one_device(tmp_path):
    story = Story()
    story.new(GIB, device="cpu")
    story.new(MIB)
    check = ("check", story.write(tmp_path / "log"), "--max-peak", "2MiB")
    assert cli(*check).status == 3
    assert cli(*check, "--device", "cuda:0").status == 0
    assert "cpu, cuda:0" in cli(*check, "--device", "cuda:1").error


def cut_off(story, path):
    path.write_bytes(story.write(path).read_bytes() + b'{"ev":"produce","t":9')


def killed(story, path):
    story.add(SessionStart)
    story.write(path)


def crashed(story, path):
    story.end("failure")
    story.write(path)


def without_tensors(story, path):
    path.write_text('{"ev":"step","t":0,"step":0}\n')


@pytest.mark.parametrize("damage", [cut_off, killed, crashed, without_tensors])
def test_input_that_may_hide_its_peak_neither_passes_nor_serves_as_a_baseline(tmp_path, damage):
    path = tmp_path / "log"
    damage(loop(5, lambda *_: None), path)
    for file in (path, saved(path)):
        outcome = cli("check", file, "--max-peak", "1TiB")
        assert (outcome.status, outcome.out, "cannot pass" in outcome.err) == (1, "", True)
    assert json.loads(cli("check", path, "--no-leaks", "--json").out)["passed"] is False
    assert "baseline" in cli("check", run(tmp_path, "a", MIB), "--baseline", path).error


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--max-peak", "lots"],
        ["--no-leaks", "--tolerance", "5%"],
        *(["--baseline", "b", "--tolerance", text] for text in ("5", "0.05", "-1%", "nan%", "")),
    ],
)
def test_a_check_that_is_unclear_is_wrong_usage(flags):
    assert cli("check", "a", *flags).status == 2


def test_check_names_the_top_holder_of_a_snapshot_whose_scopes_are_in_any_order(tmp_path):
    peak = {"bytes": 300, "t": 5, "count": 2, "by_scope": {"": 100, "fc1": 200}, "tensors": []}
    device = {"live_bytes": 0, "live_count": 0, "peak": peak}
    saved = {"version": 1, "events": 4, "complete": True, "anomalies": {}}
    saved["devices"] = {"cpu": device}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    result = cli("check", tmp_path / "saved.json", "--max-peak", 299)
    assert result.status == 3
    assert "the top holder is fc1, with 200 B" in result.out


def test_the_manuals_example_of_a_finding_works():
    code = next(b for b in blocks(ROOT / "docs/architecture.md", "python") if "@wording" in b)
    exec(code, module := {})
    story = Story()
    story.new(GIB, name="logits")
    collector = new_collector([*figures(), module["OneTensor"], Conclusion])
    collector.feed(story.events)
    (finding,) = collector.snapshot().findings
    assert finding.title == "logits (1.00 GiB) is most of the peak on cuda:0"


def test_a_given_capacity_counts_for_the_accelerators_and_not_for_the_host_beside_them():
    story = Story()
    story.new(MIB, device="cpu")
    assert story.snapshot(capacity=GIB).capacity_of("cpu") == GIB
    story.new(MIB)
    story.events.append(DeviceInfo("cuda:0", capacity=8 * GIB))
    assert story.snapshot().capacity_of("cuda:0") == 8 * GIB
    snapshot = story.snapshot(capacity=GIB)
    assert (snapshot.capacity_of("cuda:0"), snapshot.capacity_of("cpu")) == (GIB, None)
