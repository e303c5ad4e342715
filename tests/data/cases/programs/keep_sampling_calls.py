"""Sampling without `no_grad`: each call piles up one graph, of which the images are a part."""

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))


def sample():
    image = torch.randn(4, 3, 32, 32)
    for _ in range(50):
        image = (image - 0.1 * model(image)) / 0.99 + 0.01 * torch.randn_like(image)
    return image.detach()


for _ in range(3):
    sample()
