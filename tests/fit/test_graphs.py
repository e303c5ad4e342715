"""A script's own CUDA graphs and memory pools, against arithmetic."""

import pytest

from tests.fit.conftest import MIB

STEP = """
model, x = nn.Linear(1024, 1024).cuda(), torch.empty(2**16, 1024, device="cuda")
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
def step():
    optimizer.zero_grad(); model(x).relu().sum().backward(); optimizer.step()
"""
BATCH = 256 * MIB


def test_a_captured_step_keeps_its_pool_from_later_work(dry):
    plain = dry(STEP, "for _ in range(999): step()")
    outcome = dry(STEP, """
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20): step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            assert torch.cuda.is_current_stream_capturing()
            step()
        torch.cuda.empty_cache()
        torch.empty_like(x)
        while True: graph.replay()
    """)  # fmt: skip
    assert BATCH <= outcome.peak_reserved_bytes - plain.peak_reserved_bytes < BATCH + 64 * MIB
    assert outcome.steps > 21
    assert {"optimizer", "optimizer_in_backward"} & plain.changes.keys() - outcome.changes.keys()
    assert not outcome.cut_short, outcome.notes


@pytest.mark.parametrize("leaks", [False, True])
def test_only_what_replays_leave_behind_is_growth(dry, leaks):
    script = dry.write(STEP, f"""
        for _ in range(3): step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): step()
        kept = []
        while True: graph.replay(); kept.append(x[:{1024 * leaks}].clone())
    """)  # fmt: skip
    assert ("so far" in dry.answer(script, capacity=2**33)) == leaks


def test_graphed_callables_keep_their_activations(dry):
    outcome = dry(STEP, """
        model = torch.cuda.make_graphed_callables(model, (x,))
        assert torch.cuda.memory_allocated() > 3 * x.nbytes  # with the output and its gradient
        for _ in range(999): step()
    """)  # fmt: skip
    assert not outcome.cut_short, outcome.notes


def test_a_pool_is_shared_on_request_and_given_back_with_its_last_owner(dry):
    dry("""
        take = lambda: torch.empty(2**26, device="cuda")
        reserved = lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved() // 2**28
        first, second, pool = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.MemPool()
        with torch.cuda.graph(first): take()
        with torch.cuda.graph(second, first.pool()): take()
        with torch.cuda.use_mem_pool(pool): take()
        del first
        assert reserved() == 2
        del second
        assert reserved() == 1
        del pool
        assert reserved() == 0
    """)
