"""`pytest tests/gpu` needs a CUDA device. Without one these tests are deselected, not skipped."""

import importlib.util
import shutil
from pathlib import Path

HERE = Path(__file__).parent


def _has_gpu():
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return False
    return bool(importlib.util.find_spec("torch")) and __import__("torch").cuda.is_available()


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if HERE in item.path.parents]
    if ours and not _has_gpu():
        config.hook.pytest_deselected(items=ours)
        items[:] = [item for item in items if HERE not in item.path.parents]
