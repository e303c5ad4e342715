"""Each step makes a new optimizer, and keeps it.

Right answer: a leak of Adam's two averages and its step count: 2 * 64 * 64 * 4 + 4 bytes.
"""

import torch

model = torch.nn.Linear(64, 64, bias=False)
optimizers = []
for _ in range(12):
    optimizers.append(torch.optim.Adam(model.parameters()))
    model(torch.randn(8, 64)).sum().backward()
    optimizers[-1].step()
    model.zero_grad()
