"""`streamprof fit`, from outside."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, cli, cli_process

EXAMPLE = [str(ROOT / "examples" / "language_model.py"), "--layers", "2", "--length", "1024"]
GIB = 2**30


def fit(*arguments):
    pytest.importorskip("torch")
    return cli_process("fit", *map(str, arguments))


def test_too_small_a_card_exits_3_with_the_phases_and_options():
    result = fit("--capacity", "6GiB", *EXAMPLE)
    assert result.status == 3
    assert result.out.startswith("Does not fit in 6.00 GiB: peak ")
    for words in ("\nforward ", "\noptimizer ", "for b in model.blocks:", ", fits)", "500 MiB"):
        assert words in result.out


def test_the_largest_batch_and_a_log_that_every_command_reads(tmp_path):
    log = tmp_path / "dry.jsonl"
    flags = "--json", "--gpu", "T4", "--context", "1GiB", "--largest", "batch", "-o", log
    result = fit(*flags, *EXAMPLE, "--batch", "{batch}")
    answer = json.loads(result.out)
    device, largest = answer["devices"]["cuda:0"], answer["largest"]
    assert (result.status, answer["fits"], answer["options"]) == (0, True, [])
    assert device["peak_bytes"] == largest["tried"][str(largest["value"])]
    assert str(largest["value"] + 1) in largest["tried"]
    assert device["margin_bytes"] == answer["capacity"] - GIB - device["peak_reserved_bytes"] >= 0
    replayed = json.loads(cli("replay", log, "--json").out)["devices"]["cuda:0"]
    assert replayed["peak"]["bytes"] == device["peak_bytes"]
    assert replayed["reserved"]["peak_bytes"] == device["peak_reserved_bytes"]
    assert replayed["capacity"] == answer["capacity"]
    assert cli("check", log, "--max-peak", "1GiB").status == 3
    for command in (["diagnose"], ["diff", log], ["report", "-o", tmp_path / "report.html"]):
        assert cli(*command, log).status == 0


LEAKING = """
import sys, torch
device = sys.argv[1]
torch.empty(2**26, device=device)  # a peak of 256 MiB, as while a checkpoint loads
model, kept = torch.nn.Linear(8, 8).to(device), []
optimizer = torch.optim.SGD(model.parameters())
for number in range(10_000):
    model(torch.ones(8, device=device)).sum().backward()
    optimizer.step()
    if number == 5 or sys.argv[2] == "always":
        kept.append(torch.ones(2**20, device=device))
"""


@pytest.mark.parametrize(("runs", "device"), [("dry", "cuda"), ("on_the_cpu", "cpu")])
def test_a_leak_below_an_earlier_peak_is_told_with_the_steps_that_fit(request, runs, device):
    runs = request.getfixturevalue(runs)
    text = runs.answer(runs.write(LEAKING), device, "always", capacity=GIB, context=0)
    assert text.startswith("Fits in 1.00 GiB so far")
    steps = re.search(r"about 4.00 MiB more behind.* about (\d+) more steps", text)[1]
    assert int(steps) == pytest.approx(1024 / 4 - 12, abs=6)  # cuBLAS takes 16 MiB


def test_a_peak_that_still_grows_is_told_though_nothing_is_left_behind(dry):
    growing = LEAKING.replace(
        "kept.append(torch.ones(2**20,", "(torch.ones(2**26 + 2**20 * number,"
    )
    text = dry.answer(dry.write(growing), "cuda", "always", capacity=9 * GIB)
    assert "still grew by 4.00 MiB" in text


def test_what_is_kept_only_once_is_no_growth(dry):
    assert "so far" not in dry.answer(dry.write(LEAKING), "cuda", "once", capacity=GIB)


def test_a_script_that_would_retry_with_less_is_told_that_it_did_not(tmp_path):
    lines = ["import torch", "try: torch.ones(2**31).cuda()", "except torch.OutOfMemoryError: pass"]
    (script := tmp_path / "retry.py").write_text("\n".join(lines))
    result = fit("--capacity", "4GiB", "--no-options", script)
    assert result.status == 3
    assert "retry.py:2 seems to handle running out of memory" in result.out


def test_a_script_that_uses_no_gpu_is_not_said_to_fit(tmp_path):
    (tmp_path / "host.py").write_text("import torch; print('hello'); torch.ones(9)")
    result = fit("--json", "--capacity", "8GiB", tmp_path / "host.py")
    assert (result.status, list(json.loads(result.out))) == (1, ["error"])
    assert "hello" in result.err
    assert "put no tensor on the GPU" in result.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu", "Z9"], "A100-80GB"),
        (["--largest", "batch"], "--capacity"),
        (["--largest", "batch", "--gpu", "T4"], "{batch}"),
        (["--cpu", "--gpu", "T4"], "excludes"),
    ],
)
def test_wrong_usage(flags, words):
    result = cli("fit", *flags, *EXAMPLE)
    assert result.status == 2
    assert words in result.err


def test_a_real_log_is_not_replaced(tmp_path):
    (tmp_path / "run.jsonl").write_text("real")
    assert "--force" in cli("fit", "-o", tmp_path / "run.jsonl", *EXAMPLE).err
    assert (tmp_path / "run.jsonl").read_text() == "real"


def test_the_command_itself_imports_no_torch_and_so_patches_nothing():
    code = "import sys, streamprof.cli.fit; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
