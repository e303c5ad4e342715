import random
from collections import Counter

import pytest

from streamprof import Collector
from streamprof.events import Phase
from streamprof.handlers import passes
from tests.findings.story import MIB, Story
from tests.support import cli

PHASES = ("forward", "backward", "optimizer", "evaluation", "")


def random_story(seed, length):
    """With the first highest level of each phase, and its bytes by category, by brute force."""
    chance, story = random.Random(seed), Story()
    live, phase, records = {}, "", {}
    for _ in range(length):
        roll = chance.random()
        if roll < 0.05:
            phase = chance.choice(PHASES)
            story.events.append(Phase(phase))
        elif roll < 0.55 or not live:
            device, category = chance.choice(("cpu", "cuda:0")), chance.choice(("a", "b", None))
            size, addr = chance.randrange(1, 1000), chance.choice((None, story.ids * 1000))
            tensor = story.new(size, device=device, category=category, addr=addr)
            live[tensor] = device, category or "", size
            parts = Counter()
            for where, kind, held in live.values():
                parts[kind] += held * (where == device)
            if parts.total() > sum(records.get((device, phase), {}).values()):
                records[device, phase] = dict(+parts)
        else:
            for tensor in chance.sample(list(live), min(len(live), chance.choice((1, 1, 1, 2)))):
                story.free(tensor)
                del live[tensor]
    return story, records


@pytest.mark.parametrize("seed", range(12))
def test_each_phase_has_its_highest_level_whenever_snapshots_are_taken(seed, monkeypatch):
    monkeypatch.setattr(passes, "MAX_TRAINING_PASS", 5)
    story, records = random_story(seed, 5000)
    collector = Collector()
    for start in range(0, len(story.events), 300 + 400 * seed):
        collector.feed(story.events[start : start + 300 + 400 * seed])
        snapshot = collector.snapshot()
    found = {
        (name, each.phase): each
        for name, device in snapshot.devices.items()
        for each in device.phases
    }
    assert {key: each.by_category for key, each in found.items()} == records
    assert all(each.bytes == sum(each.by_category.values()) for each in found.values())
    for name, device in snapshot.devices.items():
        assert found[name, device.peak.phase].t == device.peak.t


def test_the_first_screen_says_which_phase_sets_the_peak(tmp_path):
    story = Story()
    story.new(8 * MIB)
    for phase, size in (("forward", 2), ("backward", 3), ("optimizer", 5), ("", 1)):
        story.events.append(Phase(phase))
        story.free(story.new(size * MIB))
    rows = [line.split() for line in cli("replay", story.write(tmp_path / "log")).out.splitlines()]
    start = rows.index(["peak", "of", "each", "phase:"]) + 1
    assert [" ".join(row) for row in rows[start : start + 3]] == [
        "10.0 MiB forward",
        "11.0 MiB backward",
        "13.0 MiB optimizer, which sets the peak",
    ]


def test_an_input_without_phases_has_none():
    story = Story()
    story.train()
    assert story.snapshot().devices["cuda:0"].phases == []
