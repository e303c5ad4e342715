import json

import pytest

from streamprof.events import Frame, OutOfMemory, Phase, Stack
from tests.findings.story import MIB, Story
from tests.support import cli

LOOP = Frame("forward", "model.py", 30), Frame("main", "train.py", 9)


def training(labelled=True, fails_in=None):
    """4 blocks with a weight of 1 MiB, each of which saves 10 MiB and hands 2 MiB on.

    Unless it is `labelled`, it tells no more than a CUDA snapshot does.
    """
    story = Story()
    story.events += [Stack(n, (Frame("forward", "block.py", n), *LOOP)) for n in (1, 2)]

    def new(mib, category, scope="", **fields):
        labels = {"category": category, "scope": scope} if labelled else {}
        return story.new(mib * MIB, **labels, **fields)

    for category in ["parameter"] * 4 + ["optimizer"] * 8:
        new(1, category)
    for _ in range(3):
        story.events.append(Phase("forward"))
        saved = []
        for block in range(4):
            if block == fails_in:
                story.add(OutOfMemory, "cuda:0", 10 * MIB, device_free=MIB)
                story.free(*(tensor for pair in saved for tensor in pair))
                return story
            sizes = ((10, 1), (2, 2))
            saved.append([new(n, "activation", f"layers.{block}", stack=s) for n, s in sizes])
        story.events.append(Phase("backward"))
        gradients = []
        for inner, output in reversed(saved):
            story.free(output)
            gradients.append(new(1, "gradient"))
            story.free(inner)
        story.events.append(Phase("optimizer"))
        story.free(new(1, "temporary"), *gradients)
        story.events.append(Phase(""))
    return story


def peaks_after(finding):
    return {option.change: option.peak_after / MIB for option in finding.options}


@pytest.mark.parametrize("labelled", [True, False])
def test_options_are_worked_out_from_scopes_or_from_stacks_alone(labelled):
    (finding,) = training(labelled).findings(capacity=40 * MIB)
    assert (finding.kind, finding.bytes) == ("over_capacity", (12 + 48 - 40) * MIB)
    after = peaks_after(finding)
    assert after["checkpointing"] == 12 + 4 * 2 + 10
    assert after["batch"] == 12 + 4 + 48 / 2  # the gradients are there throughout
    assert after["optimizer"] == 4 + 48
    assert "precision" not in after  # the input does not say that it is in float32
    assert list(after.values()) == sorted(after.values())
    assert [option.change for option in finding.options if option.recommended] == ["checkpointing"]
    assert ("layers.*" if labelled else "model.py:30") in finding.advice


def test_the_fewest_changes_that_fit_come_with_a_line_of_code_each():
    (finding,) = training().findings(capacity=int(22.6 * MIB))
    (best,) = (option for option in finding.options if option.recommended)
    assert (best.change, best.peak_after) == ("optimizer+checkpointing", (4 + 8 + 10) * MIB)
    assert all(any(code in line for line in finding.evidence) for code in best.code)


def test_nothing_is_said_to_fit_where_nothing_does():
    (finding,) = training().findings(capacity=2 * MIB)
    assert not any(option.recommended for option in finding.options)
    assert finding.advice.startswith("None of these is sure to fit")


def test_a_run_within_its_capacity_has_no_finding():
    assert training().findings(capacity=60 * MIB) == []


def test_after_a_failure_the_options_say_that_they_count_only_what_ran():
    (finding,) = training(fails_in=3).findings()
    assert finding.kind == "oom"
    assert peaks_after(finding)["batch"] == 12 + (3 * 12 + 10) / 2
    assert all(option.at_least for option in finding.options)
    assert "not counted" in finding.advice
    assert "(fits)" not in " ".join(finding.evidence)


def test_an_input_without_phases_is_over_capacity_without_options():
    story = Story()
    story.new(8 * MIB, "encoder")
    (finding,) = story.findings(capacity=5 * MIB)
    assert (finding.kind, finding.bytes, finding.options) == ("over_capacity", 3 * MIB, [])
    assert "encoder" in finding.advice


def test_a_saved_snapshot_is_judged_for_another_capacity(tmp_path):
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(cli("replay", training().write(tmp_path / "log"), "--json").json))
    (finding,) = cli("diagnose", saved, "--capacity", "35MiB", "--json").json["findings"]
    assert (finding["kind"], finding["bytes"]) == ("over_capacity", 25 * MIB)
    assert "Checkpoint the 4 blocks layers.*" in finding["advice"]
