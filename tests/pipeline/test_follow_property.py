"""Whatever happens to the file, `tail` ends with the answer of `replay`, or says that it cannot."""

import random

import pytest

from streamprof import Collector, replay
from streamprof.pipeline.follow.log import Follower
from tests.support import figures, log_bytes

HARMLESS = ("append", "append", "append", "poll", "poll", "rename", "restart")
HARMFUL = ("copy_and_truncate", "truncate", "delete_oldest")


def run_of(chance):
    """Tensors that live for some steps, so that any lost line changes the figures."""
    records = [{"ev": "header", "version": 1}, {"ev": "session_start", "t": 0}]
    live = []
    for step in range(40):
        records.append({"ev": "step", "t": 10 * step + 1, "step": step})
        live.append(step)
        size = chance.randrange(1, 10**6)
        records.append({"ev": "produce", "t": 10 * step + 2, "id": step, "size": size})
        if len(live) > 3:
            gone = live.pop(chance.randrange(3))
            records.append({"ev": "release", "t": 10 * step + 3, "id": gone})
    return [*records, {"ev": "session_end", "t": 999, "status": "success"}]


class World:
    """With `counts_up` the oldest part is `.1`; otherwise the newest is, as under logrotate."""

    def __init__(self, folder, counts_up):
        self.log, self.counts_up, self.parts = folder / "run.jsonl", counts_up, []
        self.log.touch()
        self.rotations = 0
        self.follower = None
        self.restart()

    def restart(self):
        if self.follower:
            self.follower.input.close()
        self.follower = Follower(str(self.log), Collector, lambda notice: None)

    def poll(self):
        self.follower.poll(60)

    def _next_part(self):
        self.rotations += 1
        if not self.counts_up:
            numbers = [int(part.suffix[1:]) + 1 for part in self.parts]
            self.parts = [
                part.rename(f"{self.log}.{n}") for part, n in zip(self.parts, numbers, strict=True)
            ]
        self.parts.append(self.log.with_name(f"run.jsonl.{self.rotations**self.counts_up}"))
        return self.parts[-1]

    def rename(self):
        if self.log.stat().st_size:
            self.log.rename(self._next_part())
            self.log.touch()

    def copy_and_truncate(self):
        if self.log.stat().st_size:
            self._next_part().write_bytes(self.log.read_bytes())
            self.truncate()

    def truncate(self):
        self.log.write_bytes(b"")

    def delete_oldest(self):
        if self.parts:
            self.parts.pop(0).unlink()


@pytest.mark.parametrize("seed", range(120))
def test_the_final_answer_is_that_of_all_that_was_written_or_is_incomplete(tmp_path, seed):
    chance = random.Random(seed)
    records, world = run_of(chance), World(tmp_path, counts_up=seed % 2)
    whole = tmp_path / "whole"
    whole.write_bytes(log_bytes(records))
    is_harmless = seed % 3 == 0
    actions, story = HARMLESS + (() if is_harmless else (chance.choice(HARMFUL),)), []
    while records:
        story.append(action := chance.choice(actions))
        if action == "append":
            count = chance.randrange(7, 20)
            count = len(records) if len(records) - count < 7 else count
            with world.log.open("ab") as file:
                file.write(log_bytes(records[:count]))
            records = records[count:]
        else:
            getattr(world, action)()
    world.poll()
    world.follower.finish()
    found = world.follower.snapshot()
    assert found.complete or not is_harmless, story
    if found.complete:
        assert figures(found.to_dict()) == figures(replay(whole).to_dict()), story
