"""Programs with sparse tensors: `sparse.py NAME DEVICE`, or `sparse.py --record FOLDER`."""

import gc
import sys

import torch
from torch import nn

ROWS, WIDTH, LOOKUPS = 20_000, 32, 16_384


def train(parameters, kind, loss):
    optimizer = kind(parameters, lr=0.1)
    for _ in range(3):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def table(kind, optimizer, device):
    layer = kind(ROWS, WIDTH, sparse=True, device=device)
    ids = (torch.arange(LOOKUPS, device=device) // 2).view(-1, 8)
    train(layer.parameters(), optimizer, lambda: layer(ids).pow(2).mean())


def adjacency(device):
    edges = torch.arange(20 * ROWS)
    indices = torch.stack([edges % ROWS, edges // 20])
    return torch.sparse_coo_tensor(indices, torch.ones(len(edges)), (ROWS, ROWS)).to(device)


def graph_network(matrix):
    layer = nn.Linear(WIDTH, 8 * WIDTH, device=matrix.device)
    features = torch.randn(ROWS, WIDTH, device=matrix.device)
    train(layer.parameters(), torch.optim.Adam, lambda: (matrix @ layer(features)).relu().mean())


def attention_over_edges(device):
    indices = torch.arange(4000, device=device).view(2, -1) // 2
    scores = nn.Parameter(torch.ones(2000, device=device))
    features = torch.randn(2000, WIDTH, device=device)

    def loss():
        matrix = torch.sparse_coo_tensor(indices, scores, (2000, 2000))
        return torch.sparse.mm(torch.sparse.softmax(matrix, 1), features).sum()

    train([scores], torch.optim.SGD, loss)


PROGRAMS = {
    "sgd": lambda device: table(nn.Embedding, torch.optim.SGD, device),
    "adagrad": lambda device: table(nn.EmbeddingBag, torch.optim.Adagrad, device),
    "adam": lambda device: table(nn.Embedding, torch.optim.SparseAdam, device),
    "coo": lambda device: graph_network(adjacency(device)),
    "csr": lambda device: graph_network(adjacency(device).coalesce().to_sparse_csr()),
    "edges": attention_over_edges,
}

if sys.argv[1] == "--record":
    import streamprof

    gc.freeze()  # or each recording would search PyTorch's objects for older tensors
    for name, program in PROGRAMS.items():
        with streamprof.record(f"{sys.argv[2]}/{name}.jsonl", full=True):
            program("cpu")
else:
    PROGRAMS[sys.argv[1]](sys.argv[2])
