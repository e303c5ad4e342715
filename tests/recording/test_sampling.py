"""When the light mode looks closer, on a clock of the test's own."""

import pytest

from streamprof.recording import sampling

MIB = 2**20


def simulate(monkeypatch, steps, seconds_a_step, level, sample_seconds=0.3, sample_bytes=2 * MIB):
    """Returns each sample's step and reason, and the budget."""
    clock = [0.0]
    monkeypatch.setattr(sampling, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(sampling, "process_time", lambda: clock[0])
    schedule, samples = sampling.Schedule(), []
    schedule.sampled("early", sample_seconds, sample_bytes)
    for step in range(steps):
        clock[0] += seconds_a_step
        schedule.budget.ticks += 1
        schedule.trend.add(*level(step))
        if schedule.wants_count():
            schedule.counted(level(step)[0], 0.1)
            schedule.budget.seconds += 0.1
        elif reason := schedule.reason_to_sample():
            samples.append((step, reason))
            schedule.sampled(reason, sample_seconds, sample_bytes)
    return samples, schedule.budget


@pytest.mark.parametrize("seconds_a_step", [0.01, 0.3, 10])
@pytest.mark.parametrize("growth", [0, MIB])
def test_a_long_run_stays_within_both_budgets(monkeypatch, seconds_a_step, growth):
    steps = 40_000
    samples, budget = simulate(monkeypatch, steps, seconds_a_step, lambda n: (n * growth,) * 2)
    assert samples
    assert budget.seconds < 0.01 * steps * seconds_a_step + 2.6
    assert budget.bytes < 3700 * steps


@pytest.mark.parametrize("seconds_a_step", [0.01, 0.3, 10])
def test_growth_at_step_40000_is_sampled_soon(monkeypatch, seconds_a_step):
    samples, _ = simulate(
        monkeypatch, 40_030, seconds_a_step, lambda n: (max(n - 40_000, 0) * MIB, 2**40)
    )
    assert samples[-1][1] == "growth"


def test_a_new_high_is_sampled_where_the_level_stays(monkeypatch):
    samples, _ = simulate(monkeypatch, 2010, 0.3, lambda n: (MIB, MIB * (1 + (n >= 2000))))
    assert (2000, "high") in samples
