"""Parameters, gradients and state divided among devices, as FSDP2 does with a unit a block."""

import re
from collections import Counter
from functools import partial

from streamprof.predict.whatif.blocks import ways_to_divide
from streamprof.predict.whatif.lives import MOMENT, Change, Life, Lives, Recorded, brief, total

DEVICES = 8  # where the input is not one rank of several
_SHARDED = ("parameter", "gradient", "optimizer", "update")
_BLOCK = re.compile(r"(?:.*?\.)??\d+\.")


def sharding(recorded: Recorded, world_size: int | None) -> Change | None:
    is_sharded = any("FSDP" in life.name for life in recorded.of("communication"))
    if is_sharded or not recorded.trains or not recorded.of("parameter"):
        return None
    if not ways_to_divide(recorded):
        return None
    devices = world_size if world_size and world_size > 1 else DEVICES
    code = "for unit in (*blocks, model): torch.distributed.fsdp.fully_shard(unit)"
    what = f"shard weights, gradients and state over {devices} devices"
    return Change("sharding", what, code, partial(_sharded, devices))


def _unit(life: Life) -> str:
    """The block whose parameter or gradient this is; "" is the rest of the model."""
    found = _BLOCK.match(life.name)
    return found[0] if found else ""


def _sharded(devices: int, recorded: Recorded, lives: Lives) -> Lives:
    parameters = [life for life in lives if life.role == "parameter"]
    result = [
        life.scaled(1 / devices) if life.role in _SHARDED else life
        for life in lives
        if life.role != "communication"
    ]
    ways = ways_to_divide(recorded)
    if not ways:
        return result
    units: Counter[str] = Counter()
    for life in parameters:
        units[_unit(life)] += life.size
    rest = units.pop("", 0)
    spans = max(ways, key=lambda way: len(way.spans) * (way.segments is None)).spans
    if not units:  # no names tell them apart
        rest, units[""] = 0, total(parameters) // len(spans)
    block = max(units.values())
    start, end = recorded.first + MOMENT, recorded.backward_end
    # The rest stays gathered. A block is there as gathered, as copied out, and as the one before.
    result += [Life(rest, start, end), Life(3 * block, spans[0][0], spans[-1][1] + MOMENT)]
    gradients = [life for life in lives if life.role == "gradient" and life.start > recorded.turn]
    if gradients:
        in_blocks = [life.start for life in gradients if _unit(life) or not rest]
        # Its weights, the next block's, its gradients, and those that are being reduced.
        first, last = min(in_blocks, default=end), max(in_blocks, default=end)
        result += [Life(block, recorded.turn, first), Life(4 * block, first, last + MOMENT)]
        result += [e.during(e.start, end) for e in gradients if rest and not _unit(e)]
        result.append(brief(block, end - MOMENT / 2))
    return result
