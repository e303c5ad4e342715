"""Records a few programs on the stand-in and on the CPU. Takes the library and a folder."""

import sys
import time
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import streamprof


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 5), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(5, 6), nn.Sigmoid())

    def forward(self, x):
        return self.second(self.first(x))


def plain(model, x):
    model(x).sum().backward()


def checkpointed(model, x):
    hidden = checkpoint(model.first, x, use_reentrant=False, preserve_rng_state=False)
    model.second(hidden).sum().backward()


def reentrant(model, x):
    hidden = checkpoint(model.first, x, use_reentrant=True, preserve_rng_state=False)
    model.second(hidden).sum().backward()


def second_order(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


def optimizer_in_backward(model, x):
    optimizer = torch.optim.SGD([model.first[0].weight], lr=0.1)
    model.first[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(3):
        model(x).sum().backward()


PROGRAMS = (plain, checkpointed, reentrant, second_order, optimizer_in_backward)

if __name__ == "__main__":
    library, folder = sys.argv[1:]
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend("standin")
    module = types.ModuleType("standin")
    vars(module).update(is_available=lambda: True, get_amp_supported_dtype=lambda: [torch.bfloat16])
    vars(module).update(current_device=lambda: 0)
    torch._register_device_module("standin", module)
    for device in ("cpu", "standin"):
        for program in PROGRAMS:
            model, x = Net().to(device), torch.ones(3, 4).to(device).requires_grad_()
            with streamprof.record(f"{folder}/{program.__name__}.{device}.jsonl"):
                program(model, x)
    # The backward thread lets go of Python objects after `backward` has returned, and aborts the
    # process if the interpreter has begun to shut down by then.
    time.sleep(1)
