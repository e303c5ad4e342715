"""The bytes that cuDNN asks for to run recurrent layers.

They are not documented. These formulas give what `cudnnGetRNNTempSpaceSizes` of cuDNN 9.24 works
out for the standard algorithm, with the descriptors of PyTorch's `cudnn/RNN.cpp`.
"""

from __future__ import annotations

from typing import NamedTuple

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_KEPT = {"lstm": 5, "gru": 6, "rnn_tanh": 1, "rnn_relu": 1}  # values, for each hidden unit
_STEPS_AT_ONCE = 256  # whose gates are worked out together, if there is one direction
_FOR_PRODUCTS = 8 * 2**20  # for each layer and direction


class Layers(NamedTuple):
    kind: str
    depth: int
    directions: int
    inputs: int
    hidden: int
    outputs: int  # fewer than the hidden units, with a projection
    has_dropout: bool
    trains: bool  # the module's mode, whether gradients are on or not
    is_packed: bool
    batch: int
    positions: int  # in all sequences together

    def reserve(self, itemsize: int) -> int:
        """What the forward pass keeps for the backward pass."""
        if not self.trains:
            return 0
        projected = (self.hidden + self.outputs) * (self.outputs != self.hidden)
        inside = self.depth * (_KEPT[self.kind] * self.hidden + projected)
        between = (self.depth - 1) * self.hidden
        rows = self.positions * self.directions
        return rows * (inside + between) * itemsize + rows * between // 8 * self.has_dropout

    def workspace(self, itemsize: int, weight_bytes: int) -> int:
        """What each pass takes while it runs."""
        hidden, gates, widest = self.hidden, GATES[self.kind], max(self.inputs, self.hidden)
        if self.directions == 1:
            forward = gates * hidden * min(_STEPS_AT_ONCE * self.batch / self.positions, 1)
            forward += hidden * (self.has_dropout and self.depth > 1)
            backward = widest + hidden * (self.depth == 1)
        else:
            forward = (2 * gates + 4) * hidden
            backward = 4 * widest + (2 if self.depth == 1 else 4) * hidden
        # Padded inputs and outputs are packed first, and so are their gradients.
        packing = 0 if self.is_packed else self.inputs + self.directions * self.outputs
        each = max(forward + packing, (backward + 2 * packing) * self.trains)
        each += self.directions * hidden * (self.outputs != hidden)
        states = (2 * gates + 3) * self.batch * hidden * itemsize
        fixed = weight_bytes + (_FOR_PRODUCTS + states) * self.depth * self.directions
        return int(each * self.positions) * itemsize + fixed
