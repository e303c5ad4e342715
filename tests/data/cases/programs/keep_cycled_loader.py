"""itertools.cycle keeps each batch of a long loader, to give it again.

Right answer: a leak of 128 * 64 * 4 = 32,768 bytes a step.
"""

import itertools

import torch

model = torch.nn.Linear(64, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = (torch.randn(128, 64) for _ in range(1000))
for batch in itertools.islice(itertools.cycle(loader), 20):
    model(batch).sum().backward()
    optimizer.step()
