"""`torch.compile` in a dry run. benchmarks/fit_compiled.py holds more models against real runs."""

import shutil
import subprocess
import sys

import pytest

import streamprof
from tests.fit.conftest import MIB, SCRIPTS

# Eager code would make three tensors of 64 MiB, and a fused kernel makes one.
CHAIN = """
x = torch.empty(2**24, device="cuda")
chain = lambda x: x.sin() * x.cos()
"""


def test_the_graphs_are_those_of_a_real_run(dry):
    script = SCRIPTS / "graph_breaks.py"
    real = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert not dry.script(script, real.stdout).notes


def test_the_peak_is_that_of_a_real_compiled_run(on_the_cpu, tmp_path):
    if shutil.which("g++") is None:
        pytest.skip("a real run needs a C++ compiler")
    script, logs = SCRIPTS / "compiled_models.py", (tmp_path / "dry.jsonl", tmp_path / "real.jsonl")
    on_the_cpu.script(script, "mlp", log=logs[0])
    subprocess.run([sys.executable, script, "mlp", logs[1]], check=True)
    dry, real = (streamprof.replay(log).devices["cpu"].peak.bytes for log in logs)
    assert dry == real


def test_kernels_are_fused_and_cuda_graphs_keep_their_pool(dry):
    outcome = dry(CHAIN, """
        torch.compile(chain)(x)
        assert torch.cuda.max_memory_allocated() == 2 * x.nbytes
        torch.cuda.empty_cache()
        torch.compile(chain, mode="max-autotune")(x)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 3 * x.nbytes  # with a copy of it, and the result
        torch.empty_like(x)
    """)  # fmt: skip
    assert outcome.peak_reserved_bytes == 4 * 64 * MIB
    assert any("autotuning" in gap for gap in outcome.not_modelled)


def test_a_failure_is_owned_up_to_even_if_the_script_would_hide_it(dry):
    outcome = dry(CHAIN, """
        torch._dynamo.config.suppress_errors = True
        torch.compile(chain, backend=lambda *_: 1 / 0)(x)
    """)  # fmt: skip
    assert outcome.peak_bytes == 4 * 64 * MIB
    (note,) = outcome.notes
    assert "counted as eager code" in note
    assert "ZeroDivisionError" in note


def test_a_compiled_model_trains_under_ddp(dry):
    outcome = dry("""
        torch.distributed.init_process_group("nccl", world_size=2)
        class Layers(nn.Sequential):
            def forward(self, x):
                return F.dropout(self[1](self[0](x)))
        layers = Layers(nn.Linear(64, 64), nn.GELU()).cuda()
        model = torch.compile(nn.parallel.DistributedDataParallel(layers), mode="reduce-overhead")
        model(torch.empty(8, 64, device="cuda")).sum().backward()
        assert layers[0].weight.grad.is_cuda
    """)
    (note,) = outcome.notes
    assert "CUDA graphs" in note


def test_a_product_in_float8_needs_no_meta_kernel_for_its_out_argument(dry):
    outcome = dry("""
        rows = torch.empty(1024, 1024, dtype=torch.float8_e4m3fn, device="cuda")
        one, out = torch.ones((), device="cuda"), rows.bfloat16()
        assert torch._scaled_mm(rows, rows.t(), one, one, out_dtype=out.dtype, out=out) is out
    """)
    assert outcome.peak_bytes == 3 * MIB + 4
