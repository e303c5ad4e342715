"""Small models, and a plain reading of a recorded log, for the recorder's tests."""

import importlib
import json
from functools import cached_property

import pytest

from tests.support import cli

torch = pytest.importorskip("torch")
nn = torch.nn
torch.set_num_threads(1)  # threads that spin for each other crawl on a busy machine
# Or the first optimizer imports it, which leaves its caller's tensors in a reference cycle.
importlib.import_module("torch._dynamo")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)).mean(1))


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def train(model, steps, batch=4, losses=None):
    optimizer = torch.optim.AdamW(model.parameters())
    takes_tokens = hasattr(model, "embed")
    for _ in range(steps):
        inputs = torch.randint(100, (batch, 32)) if takes_tokens else torch.randn(batch, 3, 32, 32)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), torch.randint(10, (batch,)))
        loss.backward()
        optimizer.step()
        if losses is not None:
            losses.append(loss.item())
    return optimizer


def records_of(path, kind):
    records = map(json.loads, path.read_text().splitlines())
    return [record for record in records if record["ev"] == kind]


class Log:
    """`tensors` are the produce records, with what the other records say of each."""

    def __init__(self, path):
        self.path = path
        self.records = [json.loads(line) for line in path.read_text().splitlines()]
        self.snapshot = cli("replay", path, "--json", "--strict").json
        self.steps = [record["step"] for record in self.of("step")]

    def of(self, kind):
        return [record for record in self.records if record["ev"] == kind]

    @property
    def cpu(self):
        return self.snapshot["devices"]["cpu"]

    @property
    def born(self):
        return [tensor for tensor in self.tensors if not tensor.get("preexisting")]

    @cached_property
    def tensors(self):
        lines = {
            r["id"]: (r["frames"][0]["file"], r["frames"][0]["line"]) for r in self.of("stack")
        }
        tensors, scopes, step = {}, [], None
        for position, record in enumerate(self.records):
            kind = record["ev"]
            if kind == "scope":
                scopes.append(record["name"])
            elif kind == "scope_finish":
                scopes.pop()
            elif kind == "step":
                step = record["step"]
            elif kind == "produce":
                tensor = tensors[record["id"]] = {"name": "", "category": None, **record}
                tensor.update(born=position, scope="/".join(scopes))
                tensor["line"] = lines.get(record.get("stack"))
            elif kind == "declare":
                tensors[record["id"]].update(name=record["name"], category=record["category"])
            elif kind == "release":
                tensors[record["id"]]["freed"] = position
            elif kind == "use":
                for used in record["ids"]:
                    tensors[used]["used_in_step"] = step
        return list(tensors.values())
