"""A serving loop without step marks keeps each embedding, made inside a scope named `encoder`.

Right answer: a leak of 64 * 256 * 4 = 65,536 bytes a request (arithmetic, and torch.profiler),
whatever the scope is called. --scope NAME renames it; --fixed keeps only the newest embedding.
"""

import argparse

import torch

import streamprof

parser = argparse.ArgumentParser()
parser.add_argument("--scope", default="encoder")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
weight = torch.randn(128, 256)
served = []
for _ in range(200):
    request = torch.randn(64, 128)
    with streamprof.scope(args.scope):
        embedding = torch.tanh(request @ weight)
    if args.fixed:
        served.clear()
    served.append(embedding)
print(len(served), "embeddings with a mean of", sum(e.mean().item() for e in served) / len(served))
