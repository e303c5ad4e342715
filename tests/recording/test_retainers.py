"""The search names what keeps tensors that accumulate, and the line that stores them."""

import functools
import gc
import inspect
import json
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import pytest

from streamprof import replay
from streamprof.recording import record, step
from tests.recording.recorded import nn, records_of, torch

pytestmark = pytest.mark.usefixtures("small_heap")

PRELUDE = """
import collections, dataclasses, functools, queue, threading, torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    output = model(torch.ones(4, 8))
    output.sum().backward()
    optimizer.step()
    return output.detach()
"""

RECORD_EACH = """
import gc, json, sys, streamprof, torch._dynamo
gc.disable()
for log, text in json.load(sys.stdin):
    gc.collect()
    with streamprof.record(log):
        exec(compile(text, "program.py", "exec"), {"__name__": __name__})
"""

# Each program marks its storing line. The retainer and its surest kind follow from its text.
PROGRAMS = {
    ("holder.items", "container"): """
        class Holder:
            __slots__ = ("items",)
        holder = Holder()
        holder.items = set()
        for _ in range(8):
            holder.items.add(train())  # stores
    """,
    ("earlier", "container"): """
        earlier = []
        for _ in range(8):
            earlier = earlier + [train()]  # stores
    """,
    ("answers", "container"): """
        import concurrent.futures
        answers = {}
        @torch.no_grad()
        def serve(number, request):
            answer = model(request)
            answers[number] = answer  # stores
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for number in range(40):
                pool.submit(serve, number, torch.ones(4, 8)).result()
    """,
    ("epochs", "container"): """
        epochs = collections.defaultdict(list)
        for number in range(14):
            epochs[f"epoch {number // 7}"].append(train())  # stores
    """,
    ("by_layer[*]", "hook"): """
        by_layer = {"first": [], "last": []}
        def keep(name, gradient):
            by_layer[name].append(gradient.clone())  # stores
        model[0].bias.register_hook(functools.partial(keep, "first"))
        model[2].bias.register_hook(functools.partial(keep, "last"))
        for _ in range(8):
            train()
    """,
    ("Registry.seen", "container"): """
        class Registry:
            seen = collections.OrderedDict()
        for number in range(8):
            Registry.seen[number, "a"] = train()  # stores
    """,
    ("remember.<closure>.seen", "closure"): """
        def make():
            seen = []
            def remember(x):
                seen.append(x)  # stores
            return remember
        remember = make()
        for _ in range(8):
            remember(train())
    """,
    ("remember.<default>.seen", "default"): """
        def remember(x, seen=[]):
            seen.append(x)  # stores
        for _ in range(8):
            remember(train())
    """,
    ("norm", "cache"): """
        @functools.lru_cache(maxsize=1000)
        def norm(x):
            return 1
        for _ in range(8):
            norm(train())  # stores
    """,
    ("model[1]._forward_hooks", "hook"): """
        def hook_for(x):
            return lambda *_: x.shape and None
        for _ in range(8):
            hook = hook_for(train())
            model[1].register_forward_hook(hook)  # stores
    """,
    ("model[0].weight._backward_hooks", "hook"): """
        for _ in range(8):
            mask = torch.ones(64, 8)
            model[0].weight.register_hook(lambda gradient, mask=mask: gradient * mask)  # stores
            train()
    """,
    ("DoubleBackward.doubled.grad_fn", "cycle"): """
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.doubled = x * 2  # stores
                return ctx.doubled
            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2
        for _ in range(8):
            Double.apply(model(torch.ones(4, 8))).sum().backward()
            optimizer.step()
    """,
    ("cells", "container"): """
        import numpy
        cells = []
        for _ in range(8):
            cell = numpy.array([{"output": train()}])
            cells.append(cell)  # stores
    """,
    ("gradients", "hook"): """
        gradients = []
        def keep(gradient):
            gradients.append(gradient.clone())  # stores
        model[2].weight.register_hook(keep)
        for _ in range(8):
            train()
    """,
    ("outputs[*]", "hook"): """
        outputs = collections.defaultdict(list)
        def keep(module, inputs, output):
            outputs[type(module).__name__].append(output.detach())  # stores
        for layer in model[:2]:
            layer.register_forward_hook(keep)
        for _ in range(8):
            train()
    """,
    ("total", "graph"): """
        def main():
            total = 0
            for _ in range(20):
                loss = model(torch.ones(4, 8)).square().sum()
                total = total + loss  # stores
        main()
    """,
    ("meter.sum", "graph"): """
        class Meter:
            sum = count = 0
            def update(self, value):
                self.count += 1
                self.sum += value  # stores
        meter = Meter()
        for _ in range(20):
            meter.update(model(torch.ones(4, 8)).sum())
    """,
    ("losses", "graph"): """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.square().sum()
        losses = []
        for _ in range(20):
            losses.append(Square.apply(model(torch.ones(4, 8))))  # stores
    """,
    ("hidden", "graph"): """
        cell, hidden = nn.GRU(8, 8), torch.zeros(1, 4, 8)
        for _ in range(20):
            out, hidden = cell(torch.ones(2, 4, 8), hidden)  # stores
    """,
    ("model.mean", "graph"): """
        model.register_buffer("mean", torch.zeros(64))
        for _ in range(20):
            output = model(torch.ones(4, 8))
            model.mean.lerp_(output.tanh().mean(0), 0.1)  # stores
    """,
    ("lowest", "graph"): """
        def attack():
            lowest = torch.zeros(64)
            for number in range(20):
                scores = model(torch.ones(4, 8)).tanh().mean(0)
                lowest[number] = scores[number]  # stores
        attack()
    """,
    ("arrays", "view"): """
        arrays = []
        for _ in range(8):
            arrays.append(train().numpy()[0, :2])  # stores
    """,
    ("Node.children[0].parent", "cycle"): """
        class Node:
            def __init__(self, data=None):
                self.data, self.children = data, []
            def add(self, child):
                self.children.append(child)
                child.parent = self  # stores
        for _ in range(8):
            Node(train()).add(Node())
    """,
    ("results.queue", "container"): """
        results = queue.Queue()
        for _ in range(8):
            results.put(train())  # stores
    """,
    ("everything", "container"): """
        recent, everything = collections.deque(maxlen=20), []
        for _ in range(8):
            output = train()
            recent.append(output)
            everything.append({"output": output})  # stores
    """,
    ("head", "container"): """
        Link = dataclasses.make_dataclass("Link", ["value", "before"])
        head = None
        for _ in range(8):
            head = Link(train(), head)  # stores
    """,
    ("table", "container"): """
        table = [None] * 50_000
        for number in range(8):
            table[number] = train()  # stores
    """,
    ("cache[*]", "container"): """
        cache = [{"k": torch.ones(1, 64), "v": torch.ones(1, 64)} for _ in range(2)]
        def extend(layer, name, x):
            layer[name] = torch.cat([layer[name], x])  # stores
        for _ in range(12):
            output = train()
            extend(cache[0], "k", output)
            extend(cache[0], "v", output)
            extend(cache[1], "k", output)
            extend(cache[1], "v", output)
    """,
    ("textwrap.kept", "container"): """
        import textwrap
        textwrap.kept = []
        for _ in range(8):
            textwrap.kept.append(train())  # stores
        del textwrap.kept
    """,
    ("best", "container"): """
        best = []
        for number in range(22):
            train()
            if number % 5 == 0:
                best.append({k: v.clone() for k, v in model.state_dict().items()})  # stores
    """,
    ("averages", "graph"): """
        averages = {}
        for _ in range(8):
            train()
            for name, p in model.named_parameters():
                averages[name] = 0.9 * averages.get(name, 0) + p * p.detach().clone()  # stores
    """,
    ("replies", "container"): """
        replies = {}
        with torch.inference_mode():
            for request in range(20):
                replies[request] = model(torch.ones(4, 8))  # stores
    """,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def retainers(path):
    return records_of(path, "keeper")


def text_of(program):
    return PRELUDE + textwrap.dedent(program)


@pytest.fixture(scope="module")
def program_logs(tmp_path_factory):
    """From a process of their own: the search has a deadline, and pytest's heap is huge."""
    folder = tmp_path_factory.mktemp("keepers")
    logs = {key: str(folder / f"{number}.jsonl") for number, key in enumerate(PROGRAMS)}
    jobs = json.dumps([(logs[key], text_of(program)) for key, program in PROGRAMS.items()])
    subprocess.run([sys.executable, "-c", RECORD_EACH], input=jobs, text=True, check=True)
    return logs


@pytest.mark.parametrize(("keeper", "kind"), PROGRAMS)
def test_a_keeper_is_named_with_its_kind_and_its_storing_line(keeper, kind, program_logs):
    lines = text_of(PROGRAMS[keeper, kind]).splitlines()
    line = 1 + next(n for n, words in enumerate(lines) if "# stores" in words)
    found = retainers(Path(program_logs[keeper, kind]))[-1]
    assert (found["keeper"], found["kinds"][0]) == (keeper, kind)
    assert found["stored_at"] == f"program.py:{line}"


def test_a_cache_of_calls_is_logged_with_its_bound(path):
    cached = functools.lru_cache(maxsize=50)(lambda _: torch.ones(256))
    with record(path):
        for number in range(10):
            step()
            cached(number)
    (leak,) = replay(path).findings
    assert (leak.growth.bound, leak.figures["bound"]) == (50, 50 * 1024)


def test_a_line_is_not_blamed_for_what_another_thread_stores_meanwhile(path):
    program = """
        inbox, seen = queue.Queue(), []
        def consume():
            for output in iter(inbox.get, None):
                seen.append(output)
                inbox.task_done()
        threading.Thread(target=consume).start()
        for _ in range(12):
            inbox.put(train())
            inbox.join()
        inbox.put(None)
    """
    jobs = json.dumps([(str(path), text_of(program))])
    subprocess.run([sys.executable, "-c", RECORD_EACH], input=jobs, text=True, check=True)
    assert {(each["keeper"], each.get("stored_at")) for each in retainers(path)} == {("seen", None)}


def test_the_search_runs_none_of_the_programs_code(path):
    calls = []

    def spy(name):
        return lambda *_: calls.append(name) or 0

    special = ["__getattribute__", "__len__", "__iter__", "__eq__", "__hash__", "__repr__"]
    special += ["__getitem__", "__bool__", "keys", "items"]
    members = {name: spy(name) for name in special}
    meta = type("Meta", (type,), {"__hash__": spy("hash"), "__eq__": spy("eq")})
    holder = meta("Holder", (), {**members, "__class__": property(spy("class"))})()
    rows = meta("Rows", (list,), members)()
    object.__setattr__(holder, "rows", {"inner": rows})
    store, rows = list.append.__get__(rows), None
    store = [[[[store]]]]
    weight = torch.ones(9, requires_grad=True)
    calls.clear()
    with (
        record(path),
        torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), spy("unpack")),
    ):
        for _ in range(6):
            step()
            store[0][0][0][0](weight.exp().sum())
    assert retainers(path)[-1]["keeper"] == "holder.rows['inner']"
    assert calls == []


@pytest.mark.usefixtures("no_collections")
def test_the_search_and_the_trace_keep_nothing_alive(path):
    kept, freed = [], []
    with record(path):
        for number in range(8):
            local = torch.ones(3)
            reference = weakref.ref(local.untyped_storage())
            step()
            del local
            freed.append(reference() is None)
            if number == 3:  # while the trace waits for it to grow
                reference = weakref.ref(kept[0].untyped_storage())
                kept = []
                freed.append(reference() is None)
            kept.append(torch.ones(5))
    assert retainers(path)[0]["keeper"] == "kept"
    assert all(freed)
    assert (sys.gettrace(), inspect.currentframe().f_trace) == (None, None)


def test_a_debuggers_trace_function_is_left_alone(path):
    def debugger(*_):
        return None

    kept = []
    sys.settrace(debugger)
    try:
        with record(path):
            for _ in range(6):
                step()
                kept.append(torch.ones(5))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert [(each["keeper"], each.get("stored_at")) for each in retainers(path)] == [("kept", None)]


def test_a_search_ends_at_its_deadline():
    from streamprof.recording.torch.retainers.search import find_paths, undisturbed

    haystack = [[[] for _ in range(1000)] for _ in range(1000)]
    began = time.thread_time()
    with undisturbed():
        assert find_paths({0}, seconds=0.05) == {}
    assert time.thread_time() - began < 0.9  # to walk it all takes seconds
    assert haystack


def test_healthy_training_is_not_searched(path, monkeypatch):
    monkeypatch.setattr("streamprof.recording.torch.retainers.watch.find_paths", None)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with record(path):
        for _ in range(12):
            loss = model(torch.ones(4)).sum()
            loss.backward()
            optimizer.step()
    assert records_of(path, "anomaly") == []


def test_building_a_deep_model_is_not_searched(path, monkeypatch):
    monkeypatch.setattr("streamprof.recording.torch.retainers.watch.find_paths", None)
    with record(path):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
        for _ in range(4):
            model(torch.ones(4)).sum().backward()
    assert records_of(path, "anomaly") == []


def test_a_data_set_that_has_no_name_yet_is_searched_ever_more_seldom(path, monkeypatch):
    searches = []
    find = "streamprof.recording.torch.retainers.watch.find_paths"
    monkeypatch.setattr(find, lambda *_: searches.append(1) or {})
    with record(path):
        examples = [torch.ones(4).numpy() for _ in range(4 * 8**3)]
    assert len(examples) > 8 ** (len(searches) - 2) > 1


def test_a_loop_that_builds_a_model_each_time_is_searched(path):
    kept = []
    with record(path):
        for _ in range(20):
            kept.append(nn.Linear(4, 4)(torch.ones(4)).detach())
    assert {each["keeper"] for each in retainers(path)} == {"kept"}
