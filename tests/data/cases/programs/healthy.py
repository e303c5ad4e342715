"""Ordinary programs of different kinds, in which there is nothing to report.

`healthy.py NAME` runs one. With `--keep`, its variables outlive it, as a script's globals do.
"""

import collections
import copy
import random
import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def mlp(inputs=32, width=128, outputs=10):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def batch(size=64):
    return torch.randn(size, 32), torch.randint(10, (size,))


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def epochs_with_validation():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(*batch(320)), batch_size=32, shuffle=True)
    for _ in range(3):
        for inputs, labels in loader:
            update(optimizer, cross_entropy(model(inputs), labels))
        with torch.no_grad():
            hits = sum((model(x).argmax(1) == y).sum().item() for x, y in loader)
    return locals()


def convnet_with_a_scheduler():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(10):
        update(optimizer, cross_entropy(model(torch.randn(8, 3, 24, 24)), batch(8)[1]))
        scheduler.step()
    return locals()


def transformer_with_varying_lengths():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64), 2, None, False)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        update(optimizer, model(torch.randn(random.randint(8, 48), 4, 32)).square().mean())
    return locals()


def gradient_accumulation():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(1, 61):
        inputs, labels = batch()
        cross_entropy(model(inputs), labels).backward()
        if number % 10 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return locals()


def mixed_precision():
    model = mlp()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    for _ in range(10):
        inputs, labels = batch()
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return locals()


def checkpointed_blocks():
    blocks = nn.ModuleList(mlp(32, 128, 32) for _ in range(10))
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
    for _ in range(5):
        hidden = torch.randn(256, 32)
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        update(optimizer, hidden.square().mean())
    return locals()


def unrolled_recurrence():
    cell, state = nn.GRUCell(16, 64), torch.zeros(32, 64)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
    for _ in range(5):
        state, loss = state.detach(), 0
        for _ in range(24):
            state = cell(torch.randn(32, 16), state)
            loss = loss + state.square().mean()
        update(optimizer, loss)
    return locals()


def adversarial_pair():
    maker, judge = mlp(8, 64, 32), mlp(32, 64, 1)
    for_maker, for_judge = (torch.optim.Adam(each.parameters()) for each in (maker, judge))
    for _ in range(10):
        fake = maker(torch.randn(64, 8))
        update(for_judge, judge(fake.detach()).mean() - judge(batch()[0]).mean())
        update(for_maker, -judge(fake).mean())
        for_judge.zero_grad()
    return locals()


def replay_buffer():
    model, buffer = mlp(512, 16, 4), collections.deque(maxlen=40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(100):
        state = torch.randn(8, 512)
        with torch.no_grad():
            model(state).argmax(1)
        buffer.append(state)
        update(optimizer, model(torch.cat(random.choices(buffer, k=2))).square().mean())
    return locals()


def rollouts():
    policy = mlp(256, 16, 4)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    for _ in range(4):
        states, actions = [], []
        with torch.no_grad():
            for _ in range(24):
                states.append(torch.randn(16, 256))
                actions.append(policy(states[-1]).argmax(1))
        states, actions = torch.cat(states), torch.cat(actions)
        for _ in range(2):
            update(optimizer, cross_entropy(policy(states), actions))
        del states, actions
    return locals()


def teacher_as_a_moving_average():
    student = mlp()
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters())
    for _ in range(12):
        inputs = batch()[0]
        update(optimizer, mse_loss(student(inputs), teacher(inputs)))
        for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            ours.lerp_(theirs.detach(), 0.01)
    return locals()


def features_computed_once():
    backbone, head = mlp(32, 64, 512), nn.Linear(512, 10)
    with torch.no_grad():
        features = [backbone(batch()[0]) for _ in range(16)]
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for feature in features * 2:
        update(optimizer, cross_entropy(head(feature), batch()[1]))
    return locals()


def best_weights_kept():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        inputs, labels = batch()
        update(optimizer, cross_entropy(model(inputs), labels))
        best = copy.deepcopy(model.state_dict())
    return locals()


def closure_optimizer():
    model, (inputs, labels) = mlp(32, 16), batch(512)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=3)

    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
    return locals()


def gradient_penalty():
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(8):
        inputs = batch(256)[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        update(optimizer, slope.square().mean())
    return locals()


@torch.inference_mode()
def serving_with_a_bounded_cache():
    model, cache = mlp(32, 64, 256), collections.OrderedDict()
    for request in range(80):
        cache[request] = model(batch(random.randint(4, 32))[0])
        if len(cache) > 16:
            cache.popitem(last=False)
    return locals()


@torch.no_grad()
def denoising():
    model = mlp(32, 128, 32)
    for _ in range(2):
        sample = batch()[0]
        for _ in range(25):
            sample = sample - 0.1 * model(sample) + 0.01 * torch.randn_like(sample)
    return locals()


@torch.no_grad()
def decoding_with_a_cache():
    project = nn.Linear(64, 192)
    for _ in range(2):
        token, keys, values = torch.randn(8, 1, 64), torch.empty(8, 0, 64), torch.empty(8, 0, 64)
        for _ in range(40):
            query, key, value = project(token).chunk(3, -1)
            keys = torch.cat((keys, key), 1)
            values = torch.cat((values, value), 1)
            token = nn.functional.scaled_dot_product_attention(query, keys, values)
    return locals()


def layers_unfrozen_in_turn():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(24):
        model[-1 - step // 2].requires_grad_(True)
        update(optimizer, model(batch()[0]).sum())
    return locals()


def inference_on_large_inputs():
    model = mlp(inputs=128)
    with torch.no_grad():
        hits = sum(model(torch.randn(512, 128)).argmax(1).sum().item() for _ in range(12))
    return locals()


def one_long_unrolling():
    cell, state, outputs = nn.GRUCell(32, 64), torch.zeros(64, 64), []
    for _ in range(60):
        state = cell(batch()[0], state)
        outputs.append(state * 2)
    torch.stack(outputs).sum().backward()
    return locals()


def power_iteration():
    matrix, vector = torch.randn(128, 128), torch.randn(128, 8)
    for _ in range(50):
        vector = torch.linalg.qr(matrix @ vector).Q
    return locals()


@torch.no_grad()
def token_by_token():
    model, tokens = nn.Sequential(nn.Embedding(10, 32), mlp()), torch.randint(10, (4, 16))
    for _ in range(40):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    return locals()


def sorted_by_length():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for size in range(20, 800, 20):
        inputs, labels = batch(size)
        outputs, weights = model(inputs), torch.ones(size)
        update(optimizer, (cross_entropy(outputs, labels, reduction="none") * weights).mean())
    return locals()


def evaluation_from_the_same_line():
    def evaluate():
        inputs, labels = batch()
        with torch.no_grad():
            cross_entropy(model(inputs), labels)

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        inputs, labels = batch()
        update(optimizer, cross_entropy(model(inputs), labels))
    for _ in range(6):
        evaluate()
    return locals()


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    variables = globals()[sys.argv[1]]()
    if "--keep" not in sys.argv:
        del variables
