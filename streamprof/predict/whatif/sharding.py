"""Parameters, gradients and state divided among devices, as FSDP2 does with a unit a block."""

import re
from collections import Counter, defaultdict
from functools import partial

from streamprof.predict.whatif.blocks import ways_to_divide
from streamprof.predict.whatif.lives import MOMENT, Change, Life, Lives, Recorded, total

DEVICES = 8  # where the input is not one rank of several
_SHARDED = ("parameter", "gradient", "optimizer", "update")
_NUMBERED = [re.compile(rf"(?:(?:.*?\.)??\d+\.){{{depth}}}") for depth in (1, 2, 3)]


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


def _unit(pattern: re.Pattern[str], life: Life) -> str:
    """The block whose parameter or gradient this is; "" is the rest of the model."""
    found = pattern.match(life.name)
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
    whole = (way for way in ways if way.segments is None)
    spans = max(whole, key=lambda way: (not way.are_single_layers, len(way.spans))).spans
    counts = {each: len({_unit(each, life) for life in parameters} - {""}) for each in _NUMBERED}
    pattern = min(counts, key=lambda each: abs(counts[each] - len(spans)))
    units: Counter[str] = Counter()
    for life in parameters:
        units[_unit(pattern, life)] += life.size
    rest = units.pop("", 0)
    is_named = bool(units)
    if not is_named:
        rest, units[""] = 0, total(parameters) // len(spans)
    block = max(units.values())
    start, end = recorded.first + MOMENT, recorded.backward_end
    # The rest stays gathered. A block is there as gathered, as copied out, and as the one before.
    result += [Life(rest, start, end), Life(3 * block, spans[0][0], spans[-1][1] + MOMENT)]
    gradients = [life for life in lives if life.role == "gradient" and life.start > recorded.turn]
    by_unit: dict[object, Lives] = defaultdict(list)
    for position, life in enumerate(gradients):
        in_order = 1 + position * len(spans) // len(gradients)
        by_unit[_unit(pattern, life) if is_named else in_order].append(life)
    result += [Life(life.size, life.start, end) for life in by_unit.pop("", ())]
    return result + _in_backward(list(by_unit.values()), block, recorded)


def _in_backward(gradients: list[Lives], block: int, recorded: Recorded) -> Lives:
    """Beside a block's weights lie the next one's, and the gradients that are being reduced."""
    if not gradients:
        return []
    starts = [unit[0].start for unit in gradients]
    ends = [*starts[1:], gradients[-1][-1].start + MOMENT]
    # The first is fetched when the backward pass reaches the model, which may hold the loss.
    in_model = (e.start for e in recorded.of("temporary") if "/" in e.scope and e.is_renewed)
    result = [
        Life(block, min(in_model, default=recorded.turn), ends[-1]),
        Life(block, starts[0], starts[-1]),
        Life(block, ends[0], recorded.backward_end),
    ]
    for unit, end in zip(gradients, ends, strict=True):
        result += [Life(life.size, life.start, max(end, life.start + MOMENT)) for life in unit]
    return result
