"""A sampling loop lacks no_grad, so each sample's graph holds those of all rounds before.

Right answer: one leak, of the hidden layer and the sample: 128 * (256 + 64) * 4 = 163,840 bytes.
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
sample = torch.randn(128, 64)
for _ in range(50):
    sample = sample - 0.1 * model(sample)
