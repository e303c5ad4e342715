"""A recurrent state is never detached, and retain_graph hides the error. No optimizer marks steps.

Right answer: each round keeps one state, of 32 * 64 * 4 = 8,192 bytes.
"""

import torch

weight, state = torch.randn(64, 64, requires_grad=True), torch.ones(32, 64)
for _ in range(25):
    state = torch.tanh(state @ weight)
    state.sum().backward(retain_graph=True)
