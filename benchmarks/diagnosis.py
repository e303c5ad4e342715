"""What the findings add to every replay, and their memory over millions of tiny steps."""

from pathlib import Path

from harness import Benchmark, in_turn, python, run

REPLAY = "import sys; from streamprof.cli import main; main(['replay', sys.argv[1], '--json'])"
WITHOUT_FINDINGS = """
import sys, types
module = sys.modules["streamprof.analysis.diagnosis"] = types.ModuleType("diagnosis")
module.__spec__ = sys.__spec__
module.diagnosis_handlers = lambda *_: []
"""


def tiny_steps(folder: Path, steps: int) -> Path:
    """Each step replaces one tensor."""
    path = folder / f"{steps}_tiny_steps.jsonl"
    with path.open("w") as log:
        for n in range(1, steps + 1):
            log.write(f'{{"ev":"step","t":{n},"step":{n}}}\n')
            log.write(f'{{"ev":"produce","t":{n},"id":{n},"size":{n % 1000},"addr":0}}\n')
            if n > 1:
                log.write(f'{{"ev":"release","t":{n},"id":{n - 1}}}\n')
    return path


def main() -> None:
    benchmark = Benchmark(__doc__)
    for flags in ((), ("--params", "200000")):
        log = benchmark.synthetic_log(2_000_000, *flags)
        commands = [python(WITHOUT_FINDINGS + REPLAY, log), python(REPLAY, log)]
        without, with_findings = in_turn(commands, benchmark.rounds)
        ratio = with_findings.cpu_seconds / without.cpu_seconds
        benchmark.at_most(f"{log.stem}: replay with findings / without", ratio, 1.03, "x")
    short, long = (run(python(REPLAY, tiny_steps(benchmark.work, n))) for n in (10**5, 2 * 10**6))
    benchmark.at_most("memory at 2,000,000 tiny steps / at 100,000", long.mib / short.mib, 1.1, "x")
    benchmark.finish()


if __name__ == "__main__":
    main()
