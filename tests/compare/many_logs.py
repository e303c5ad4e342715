"""Small training logs whose figures follow from their arguments."""

from tests.support import ROOT, write_log

MIB = 2**20
STEP_NS = 10**6
SAMPLE_FOLDERS = ROOT / "tests" / "data" / "tensorboard"


def training(activations, *, weights=MIB, device="cuda:0", header=None, start=None, end=None, t=0):
    """Step i holds `weights + activations[i]` bytes, from 100 ns into it. It has a millisecond."""
    records = [{"ev": "header", "version": 1, **header}] if header else []
    if start is not None:
        records.append({"ev": "session_start", "t": t, **start})
    tensor = {"ev": "produce", "device": device}
    records.append({**tensor, "t": t, "id": 1, "size": weights, "name": "weights"})
    for step, size in enumerate(activations):
        now = t + step * STEP_NS
        records += [
            {"ev": "step", "t": now, "step": step},
            {**tensor, "t": now + 100, "id": 2, "size": size, "name": "out", "scope": "forward"},
            {"ev": "release", "t": now + 200, "id": 2},
        ]
    if end:
        ending = end if isinstance(end, dict) else {"status": end}
        records.append({"ev": "session_end", "t": records[-1]["t"], **ending})
    return records


def write_training(path, activations, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_log(path, training(activations, **options))
