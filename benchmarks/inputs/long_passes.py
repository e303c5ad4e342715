"""Programs whose single pass is long in some way: `long_passes.py NAME LENGTH`."""

import random
import sys

import torch
from torch import nn


def train(model, loss, steps=4):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def layers(length):
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(length // 20))
    model = nn.Sequential(*blocks)
    train(model, lambda: model(torch.randn(64, 32)).sum())


def experts(length):
    model = nn.ModuleList(nn.Linear(32, 32) for _ in range(length // 8))

    def loss():
        chosen = random.sample(list(model), len(model) // 4)
        return sum(expert(torch.randn(16, 32)).sum() for expert in chosen)

    train(model, loss, steps=10)


def unrolled(length):
    cell = nn.GRUCell(32, 32)

    def loss():
        states = [torch.zeros(16, 32)]
        for x in torch.randn(length // 20, 16, 32):
            states.append(cell(x, states[-1]))
        return torch.stack(states).sum()

    train(cell, loss)


@torch.no_grad()
def stacked(length):
    model = nn.Linear(16, 512)
    torch.stack([model(torch.randn(16)) for _ in range(length)]).mean()


@torch.no_grad()
def iterated(length):
    x = nn.Linear(64, 64)(torch.randn(64, 64))
    for _ in range(length // 3):
        x = (2 * x).tanh() + x
    (x[:, None] - x[None]).pow(2).sum(-1)


@torch.no_grad()
def generated(length):
    model, keys, picks = nn.Linear(64, 64), torch.zeros(4, 1, 64), []
    for _ in range(length // 8):
        query = model(keys[:, -1:])
        keys = torch.cat([keys, query], 1)
        picks.append((query @ keys.mT).softmax(-1).argmax(-1))


@torch.no_grad()
def converted(length):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(length // 8)))
    copies = {key: value.clone() for key, value in model.state_dict().items()}
    narrow = {key: value.half() for key, value in copies.items()}
    model(torch.randn(16, 32))
    return narrow


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]](int(sys.argv[2]))
