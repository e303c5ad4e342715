"""What `run --light` and the full recorder cost a whole program.

The recorded and the plain program run at the same time on one core, so that both meet the same
machine, and their CPU times are compared. It takes Linux, and about ten minutes.
"""

import json
import os
import subprocess
import sys

from harness import SHARED, STREAMPROF, Benchmark

FIXED_SECONDS = 2

LLAMA = """
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=30,
    num_attention_heads=4,
)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[1])):
    tokens = torch.randint(1000, (2, 32))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def side_by_side(*commands):
    """The CPU seconds of each."""
    core = {max(os.sched_getaffinity(0))}
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        for command in commands
    ]
    for process in processes:
        os.sched_setaffinity(process.pid, core)
    seconds = []
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"failed: {process.args}")
        seconds.append(usage.ru_utime + usage.ru_stime)
    return seconds


def measure(benchmark, name, script, steps):
    log = benchmark.work / f"light-{script.stem}.jsonl"
    record = [*STREAMPROF, "run", "--force", "-o", log]
    program = [script, str(steps)]
    plain, light = side_by_side([sys.executable, *program], [*record, "--light", *program])
    print(f"{name}: {steps:,} steps in {plain:.1f} s, and {light:.1f} s with --light")
    share = 100 * (light - plain - FIXED_SECONDS) / plain
    benchmark.at_most(f"--light, beyond a fixed {FIXED_SECONDS} s", share, 2, "%")
    benchmark.at_most("its log for each step", log.stat().st_size / steps / 1024, 4, " KiB")
    with log.open() as lines:
        levels = [json.loads(line)["live"] for line in lines if '"counters"' in line]
    early, late = max(levels[: len(levels) // 2]), max(levels)
    benchmark.at_most("memory in the whole run / in its first half", late / early, 1.02, "x")

    few = steps // 60
    start, plain, full = side_by_side(
        [sys.executable, script, "0"],
        [sys.executable, script, str(few)],
        [*record, script, str(few)],
    )
    size = log.stat().st_size / few / 2**20
    print(f"in full: {(full - start) / (plain - start):.1f}x, and {size:.2f} MiB of log a step")


def main():
    benchmark = Benchmark(__doc__)
    llama = benchmark.work / "llama.py"
    llama.write_text(LLAMA)
    measure(benchmark, "dense_training.py", SHARED / "tools" / "dense_training.py", 12_000)
    measure(benchmark, "a Llama of 30 narrow layers", llama, 2400)
    benchmark.finish()


if __name__ == "__main__":
    main()
