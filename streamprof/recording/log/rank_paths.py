"""Gives each process of a distributed job a log of its own."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

DEFAULT_LOG = "streamprof.jsonl"

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, DeepSpeed, Accelerate
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Rank(NamedTuple):
    number: int
    world_size: int


def current_rank() -> Rank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    for variables in _LAUNCHERS:
        number, size = (os.environ.get(variable, "") for variable in variables)
        if number.isdecimal() and size.isdecimal():
            return Rank(int(number), int(size))
    return None


def log_path(path: str | os.PathLike[str], rank: Rank | None) -> Path:
    """`run.jsonl` becomes `run.rank3.jsonl`, unless `{rank}` says where the number goes."""
    text = os.fspath(path)
    result = Path(text.replace("{rank}", str(rank.number if rank else 0)))
    if text.endswith(("/", os.sep)) or os.path.isdir(result):
        result /= DEFAULT_LOG
    if rank is None or (os.path.exists(result) and not os.path.isfile(result)):
        return result
    tags = f".rank{rank.number}" if rank.world_size > 1 and "{rank}" not in text else ""
    # The log of the attempt that failed is the one that matters, so a restart leaves it alone.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if restart.isdecimal() and int(restart):
        tags += f".restart{restart}"
    is_compressed = result.suffix.lower() in (".gz", ".zst")
    suffix = "".join(result.suffixes[-2 if is_compressed else -1 :])
    return result.with_name(f"{result.name.removesuffix(suffix)}{tags}{suffix}")
