"""Real programs under the recorder. Each one's docstring works out its right answer."""

import re

import pytest

from streamprof import replay
from tests.findings.programs import PROGRAMS, recorded

pytest.importorskip("torch")

# The retainer, the text of the storing line, the bytes a step, and a word of the advice.
KEPT = {
    "keep_list_attribute.py": ("logger.history['loss']", ".append(value)", 262_144, ".item()"),
    "keep_forward_hook.py": ("captured", "= output.detach()", 262_144, "handle.remove()"),
    "keep_lru_cache.py": ("Batch.scale", "batch.scale()", 262_144, "cache"),
    "keep_exception.py": ("failures", "failures.append", 262_144, "str(error)"),
    "keep_running_total.py": ("total", "total += loss", 301_060, "loss.item()"),
    "keep_small_slice.py": ("previews", "previews.append", 1_048_576, ".clone()"),
    "keep_cycle.py": ("Batch.on_done.__self__", "self.on_done =", 262_144, "Break the cycle"),
    "keep_sampling_graph.py": ("sample", "sample = sample -", 163_840, "torch.no_grad()"),
    "keep_retained_graph.py": ("state", "state = torch.tanh", 8192, ".detach()"),
    "miss_eval_after_training.py": ("predictions", "predictions.append", 256_000, ".item()"),
    "miss_unmarked_scope.py": ("served", "served.append", 65_536, ".item()"),
    "miss_unmarked_scope.py --scope load_batch": ("served", "served.append", 65_536, ".item()"),
}
IRREGULAR = {f"leak_at_random.py {steps}": "hard" for steps in (30, 50, 80)}
IRREGULAR["leak_in_bursts.py"] = "gallery"
FIXED = [
    f"{name} --fixed" for name in ("keep_cycle.py", "keep_running_total.py", "miss_epoch_pileup.py")
]
HEALTHY = [
    f"healthy.py {name}{' --keep' * (number % 2)}"
    for number, name in enumerate(
        re.findall(r"^def (\w+)\(\):", (PROGRAMS / "healthy.py").read_text(), re.M)
    )
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    others = ("miss_epoch_pileup.py", "keep_optimizers.py", "keep_cycled_loader.py")
    others += (
        "keep_trials.py",
        "keep_sampling_calls.py",
        *IRREGULAR,
        "decode_whole_batch.py --fixed",
    )
    return recorded(tmp_path_factory.mktemp("logs"), [*KEPT, *FIXED, *HEALTHY, *others])


@pytest.fixture(scope="module")
def library_logs(tmp_path_factory):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    imports = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
    commands = ["miss_trainer_evaluate.py", "calm_generate.py"]
    commands += ("keep_session_caches.py", "keep_session_caches.py --scores")
    commands += ["keep_session_caches.py --beams"]
    return recorded(tmp_path_factory.mktemp("logs"), commands, imports)


@pytest.mark.parametrize("command", KEPT)
def test_a_leak_is_one_finding_with_its_keeper_its_storing_line_and_advice_that_fits(logs, command):
    keeper, storing, rate, advice = KEPT[command]
    (leak,) = replay(logs[command]).findings
    assert (leak.kind, leak.keeper, leak.bytes_per_step) == ("leak", keeper, rate)
    file, _, line = leak.stored_at.rpartition(":")
    assert file.endswith(command.split()[0])
    assert storing in (PROGRAMS / file).read_text().splitlines()[int(line) - 1]
    assert advice in leak.advice


@pytest.mark.parametrize("command", IRREGULAR)
def test_a_leak_at_random_or_in_bursts_is_found_with_its_keeper(logs, command):
    (leak,) = replay(logs[command]).findings
    assert (leak.kind, leak.keeper) == ("leak", IRREGULAR[command])


def test_the_recorder_logs_each_pass_of_a_loop_without_steps(logs):
    log = logs["miss_unmarked_scope.py"]
    (leak,) = replay(log).findings
    assert log.read_text().count('{"ev":"pass"}') >= leak.growth.additions - 1 > 0


def test_optimizers_that_are_made_again_and_again_leak_their_state(logs):
    (leak,) = replay(logs["keep_optimizers.py"]).findings
    assert (leak.kind, leak.cause, leak.bytes_per_step) == ("leak", "optimizer", 2 * 16_384 + 4)
    assert "once, before the loop" in leak.advice


def test_the_models_of_earlier_trials_are_one_leak_with_their_keeper(logs):
    (leak,) = replay(logs["keep_trials.py"]).findings
    assert (leak.cause, leak.keeper) == ("model", "results")
    assert leak.stored_at.endswith("keep_trials.py:22")
    assert leak.bytes == pytest.approx(11 * 3 * 65_536, rel=0.01)


def test_a_graph_that_piles_up_is_not_also_said_to_be_held_too_long(logs):
    (accumulation,) = replay(logs["keep_sampling_calls.py"]).findings
    assert (accumulation.kind, accumulation.cause, accumulation.keeper) == (
        "pile_up",
        "graph",
        "image",
    )


def test_batches_that_are_sorted_by_length_get_a_note(logs):
    (log,) = (log for command, log in logs.items() if "sorted_by_length" in command)
    assert any("largest batch first" in note for note in replay(log).notes)


def test_the_batches_that_a_cycled_loader_keeps_are_found_though_no_variable_holds_it(logs):
    (leak,) = replay(logs["keep_cycled_loader.py"]).findings
    assert (leak.keeper, leak.bytes_per_step) == ("<itertools.cycle>", 32_768)
    assert "yield from loader" in leak.advice


def test_what_piles_up_through_each_epoch_is_found_with_the_peak_of_the_fixed_program(logs):
    (accumulation,) = replay(logs["miss_epoch_pileup.py"]).findings
    assert (accumulation.kind, accumulation.keeper) == ("pile_up", "predictions")
    assert accumulation.bytes == pytest.approx(16 * 256_000, rel=0.01)
    assert accumulation.peak_after == pytest.approx(1_317_544, rel=0.01)


def test_the_logits_that_trainer_gathers_are_found_with_the_peak_of_the_fixed_program(library_logs):
    (accumulation,) = replay(library_logs["miss_trainer_evaluate.py"]).findings
    assert (accumulation.kind, accumulation.bytes) == ("pile_up", (160 + 152) * 32 * 1000 * 4)
    assert accumulation.peak_after == pytest.approx(4_955_140, rel=0.01)
    assert "preprocess_logits_for_metrics" in accumulation.advice


@pytest.mark.parametrize("command", [*FIXED, *HEALTHY, "decode_whole_batch.py --fixed"])
def test_a_healthy_program_raises_nothing(logs, command):
    snapshot = replay(logs[command])
    assert [finding.title for finding in snapshot.findings] == []
    assert [check.gap for check in snapshot.checks if check.undecided] == []


@pytest.mark.parametrize("command", ["calm_generate.py", "keep_session_caches.py --scores"])
def test_generate_raises_nothing(library_logs, command):
    assert replay(library_logs[command]).findings == []


def test_the_caches_that_beam_searches_return_are_one_leak(library_logs):
    (leak,) = replay(library_logs["keep_session_caches.py --beams"]).findings
    assert (leak.kind, leak.keeper) == ("leak", "sessions")
    positions = sum(31 + user % 3 for user in range(10))
    assert leak.bytes == pytest.approx(2 * 2 * 2 * positions * 64 * 4, rel=0.15)


def test_the_caches_of_finished_requests_are_one_leak(library_logs):
    (leak,) = replay(library_logs["keep_session_caches.py"]).findings
    assert (leak.kind, leak.keeper, leak.bytes_per_step) == ("leak", "sessions", 32_768)
