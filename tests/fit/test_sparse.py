"""Sparse and jagged tensors in a dry run."""

import subprocess
import sys

import pytest

import streamprof
from tests.fit.conftest import MIB, SCRIPTS

SCRIPT = SCRIPTS / "sparse.py"


@pytest.fixture(scope="module")
def real_logs(tmp_path_factory, on_the_cpu):
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, SCRIPT, "--record", folder], check=True)
    return folder


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam", "coo", "csr", "edges"])
def test_the_peak_is_that_of_a_real_run(name, real_logs, on_the_cpu, dry, tmp_path):
    on_the_cpu.script(SCRIPT, name, "cpu", log=tmp_path / "dry.jsonl")
    fake, real = (
        streamprof.replay(log).devices["cpu"].peak.bytes
        for log in (tmp_path / "dry.jsonl", real_logs / f"{name}.jsonl")
    )
    assert fake == pytest.approx(real, rel=0.02)
    assert dry.script(SCRIPT, name, "cuda").steps == 3


def test_a_sparse_gradient_takes_a_row_for_each_lookup(dry):
    outcome = dry("""
        table = nn.Embedding(2**26, 64, sparse=True, device="cuda")
        table(torch.arange(4096, device="cuda")).sum().backward()
        assert table.weight.grad.is_cuda and table.weight.grad.coalesce().values().shape == (4096, 64)
    """)  # noqa: E501
    assert 2**26 * 64 * 4 + MIB < outcome.peak_bytes < 2**26 * 64 * 4 + 3 * MIB


def test_indices_that_are_too_many_to_compute_are_taken_as_distinct(dry):
    outcome = dry("""
        edges, shape = torch.randint(2**20, (2, 10**8)), (2**20, 2**20)
        matrix = torch.sparse_coo_tensor(edges, torch.ones(10**8), shape, device="cuda")
        assert matrix.coalesce().values().numel() == 10**8
    """)
    # Two matrices of two indices and a float for each entry, and three arrays to sort them.
    assert outcome.peak_bytes == 10**8 * (2 * (8 + 8 + 4) + 3 * 8)
    assert [guess.changes_size for guess in outcome.guesses] == [True]


def test_a_jagged_batch_takes_no_padding(dry):
    outcome = dry("""
        rows = [torch.empty(length, 256) for length in (1, 1, 4094)]
        batch = torch.nested.nested_tensor(rows, layout=torch.jagged, device="cuda")
        nn.ReLU()(batch).layout
    """)
    assert outcome.peak_bytes == pytest.approx(2 * 4096 * 256 * 4, abs=1000)


def test_attention_on_a_jagged_batch_makes_no_scores(dry):
    outcome = dry("""
        for dtype in (torch.bfloat16, torch.float32):
            rows = [torch.empty(length, 8, 64, dtype=dtype) for length in (48, 48, 4000)]
            batch = torch.nested.nested_tensor(rows, layout=torch.jagged, device="cuda")
            heads = batch.requires_grad_().transpose(1, 2)
            F.scaled_dot_product_attention(heads, heads, heads).values().sum().backward()
    """)
    size = 4096 * 8 * 64 * 4
    assert 5 * size < outcome.peak_bytes < 9 * size  # with the result and three gradients


def test_a_product_of_sparse_matrices_has_its_true_entries(dry):
    """The square of a band of 3 diagonals is one of 5."""
    outcome = dry("""
        band = torch.ones(400, 400).triu(-1).tril(1).cuda().to_sparse()
        for matrix in (band, band.to_sparse_csr()):
            assert (matrix @ matrix).values().numel() == 5 * 400 - 6
        values = band.values().clone().requires_grad_()
        band = torch.sparse_coo_tensor(band.indices(), values, band.shape)
        torch.sparse.sum(torch.sparse.mm(band, band)).backward()
        assert values.grad.shape == values.shape
    """)
    assert outcome.cut_short
    assert not outcome.guesses
