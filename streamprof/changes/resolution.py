"""Smaller images, where the batch is one already."""

from __future__ import annotations

import math
from collections.abc import Iterator

from streamprof.changes.batch import batch_size
from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job
from streamprof.changes.fused_attention import attention_scores
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded, once
from streamprof.predict.whatif.runs import operator

_LEAST_SIDE = 128
_STRIDES = (1, 2, 4, 8, 16, 32)


class Resolution(Change):
    name = "resolution"
    what = "scale the images down"
    code = Code('images = torch.nn.functional.interpolate(images, scale_factor=0.5, mode="area")')
    effect = Effect.LEARNING
    effort = 5

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if sides := image_sides(recorded):
            height, width = sides
            what = f"{self.what} from {height} x {width} to {height // 2} x {width // 2}"
            yield Estimate(quartered, f"{what}, if the model takes any size")


@once
def image_sides(recorded: Recorded) -> tuple[int, ...]:
    """Where a convolutional model gets one large image."""
    shapes = (tensor.event.shape or () for tensor in recorded.of("input"))
    sides = max((shape[2:] for shape in shapes if len(shape) == 4), default=(0, 0))
    convolves = any(operator(tensor) == "convolution" for tensor in recorded.forward)
    return sides if convolves and min(sides) >= _LEAST_SIDE and batch_size(recorded) == 1 else ()


def quartered(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """Positions may be flattened into one extent, and attention over all of them has two."""
    pixels = math.prod(image_sides(recorded))
    positions = {pixels // stride**2 for stride in _STRIDES} - {0, 1}
    scores = attention_scores(recorded, lifetimes)

    def share(tensor: PassTensor) -> float:
        shape = tensor.event.shape or ()
        if tensor.role not in ("activation", "temporary", "input") or recorded.is_like_a_weight(
            tensor
        ):
            return 1
        # In windows there are many small squares, which get fewer but no smaller.
        if tensor in scores and positions >= {*shape[-2:]} and math.prod(shape[:-2]) < shape[-2]:
            return 1 / 16
        return 1 / 4 if len(shape) == 4 or tensor in scores or positions & {*shape} else 1

    return [tensor.scaled(share(tensor)) for tensor in lifetimes]
