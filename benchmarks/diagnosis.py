"""The memory of `diagnose` over millions of tiny steps."""

from pathlib import Path

from harness import STREAMPROF, Benchmark, run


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
    logs = (tiny_steps(benchmark.work, steps) for steps in (10**5, 2 * 10**6))
    short, long = (run([*STREAMPROF, "diagnose", log]) for log in logs)
    benchmark.at_most("memory at 2,000,000 tiny steps / at 100,000", long.mib / short.mib, 1.1, "x")
    benchmark.finish()


if __name__ == "__main__":
    main()
