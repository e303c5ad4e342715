"""Phases, categories and stacks."""

import pytest

from streamprof.recording import record
from tests.recording.recorded import Log, nn, torch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def phases(path):
    return [record["phase"] for record in Log(path).of("phase") if record["phase"]]


def test_the_phases_of_training_and_evaluation(path):
    class Rotated(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            with torch.no_grad():
                angle = torch.ones(4).cos()
            return hidden * angle

    model = Rotated(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with record(path):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.ones(2, 4)).sum()
    assert phases(path) == ["forward", "backward", "optimizer", "evaluation"]


def test_a_reentrant_checkpoint_is_no_evaluation(path):
    from torch.utils.checkpoint import checkpoint

    model = nn.Linear(4, 4)
    with record(path):
        checkpoint(model, torch.ones(4, requires_grad=True), use_reentrant=True).sum().backward()
    assert phases(path) == ["forward", "backward"]


def test_inputs_temporaries_and_state_are_told_apart(path):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    with record(path):
        nn.functional.cross_entropy(model(torch.ones(11, 5)), torch.zeros(11).long()).backward()
        optimizer.step()
    born = Log(path).born

    def sizes(category, scope=""):
        return [t["size"] for t in born if t["category"] == category and scope in t["scope"]]

    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert sizes("input") == [11 * 5 * 4, 11 * 8]
    assert sum(sizes("gradient")) == weights
    assert sum(sizes("optimizer")) == 2 * weights + 4 * 4
    assert sum(sizes("temporary", "optimizer")) >= weights
    assert 11 * 7 * 4 in sizes("temporary", "backward")


def test_a_cache_of_keys_and_values_and_library_frames(path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    with record(path), torch.no_grad():
        cache = model(torch.zeros(3, 5).long(), use_cache=True).past_key_values
    log = Log(path)
    kept = [t for t in log.born if "freed" not in t]
    assert [(t["category"], t["size"]) for t in kept] == [("kv_cache", 3 * 5 * 16 * 4)] * 4
    (frames,) = [stack["frames"] for stack in log.of("stack") if stack["id"] == kept[0]["stack"]]
    assert frames[0]["file"].endswith("cache_utils.py")
    assert __file__ in [frame["file"] for frame in frames]
    assert len(cache) == 2


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("as_view", [False, True])
def test_a_bucket_of_ddp_is_communication(path, first_step, as_view):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with record(path, steps=range(first_step, 9)):
            model = nn.parallel.DistributedDataParallel(
                nn.Linear(13, 7), gradient_as_bucket_view=as_view
            )
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(4):
                model(torch.ones(13)).sum().backward()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    buckets = [t for t in Log(path).tensors if t["size"] == 14 * 7 * 4 and "freed" not in t]
    assert [t["category"] for t in buckets] == ["communication"]
