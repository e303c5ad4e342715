"""A brute-force model of the log's meaning, and stories to try it on."""

from collections import Counter, defaultdict

from hypothesis import strategies as st

IDS = st.integers(0, 9)
THREADS = st.integers(0, 2)
SCOPES = st.sampled_from(["a", "b", "c"])


def _kind(ev, required, **optional):
    return st.fixed_dictionaries({"ev": st.just(ev), **required}, optional=optional)


_PRODUCE = _kind(
    "produce",
    {"id": IDS, "size": st.sampled_from([0, 1, 8, 8, 100, 4096, 2**40])},
    device=st.sampled_from(["cpu", "cuda:0"]),
    tid=THREADS,
    addr=st.sampled_from([0, 512, 2**20, 2**46, 2**63 + 4096]),
    name=st.sampled_from(["x", "é"]),
    category=st.sampled_from(["weight", "grad"]),
)
_RELEASE = _kind("release", {"id": IDS})
_EVENT = st.one_of(
    _PRODUCE,
    _PRODUCE.map(dict),
    _RELEASE,
    _RELEASE.map(dict),
    _kind("produce", {"id": IDS, "base": IDS, "size": st.just(2)}, addr=st.just(516)),
    _kind("scope", {"name": SCOPES}, tid=THREADS),
    _kind("scope_finish", {"name": SCOPES}, tid=THREADS),
    _kind("step", {"step": st.integers(0, 99)}),
)


@st.composite
def stories(draw):
    records, t = [], 0
    for record in draw(st.lists(_EVENT, min_size=draw(st.sampled_from([1, 40])), max_size=120)):
        t += draw(st.sampled_from([0, 1, 1, 7, -3, 5000, 10**9]))
        records.append({**record, "t": t})
    return records


class Model:
    """Copies the whole live set after every event."""

    def __init__(self, records):
        self.blocks, self.holders, self.stacks = [], {}, defaultdict(list)
        self.history, self.repairs, self.now = [], Counter(), records[0]["t"]
        for record in records:
            self.now = max(self.now, record["t"])
            getattr(self, f"_{record['ev']}")(record)
            self.history.append((self.now, record, self._live()))

    def _live(self):
        return [block for block in self.blocks if block["end"] is None]

    def _produce(self, record):
        if record["id"] in self.holders:
            self.repairs["duplicate_produce"] += 1
            self._release(record)
            self.history.append((self.now, {"ev": "release"}, self._live()))
        if record.get("base") in self.holders:
            self.holders[record["id"]] = self.holders[record["base"]]
            return
        self.repairs["unknown_base"] += "base" in record
        scope = "/".join(self.stacks[record.get("tid", 0)])
        block = {"device": "cpu", "name": "", "category": "", **record}
        self.blocks.append(block | {"scope": scope, "t": self.now, "end": None})
        self.holders[record["id"]] = self.blocks[-1]

    def _release(self, record):
        block = self.holders.pop(record["id"], None)
        if block is None:
            self.repairs["unknown_release"] += 1
        elif not any(other is block for other in self.holders.values()):
            block["end"] = self.now

    def _scope(self, record):
        self.stacks[record.get("tid", 0)].append(record["name"])

    def _scope_finish(self, record):
        stack = self.stacks[record.get("tid", 0)]
        if record["name"] not in stack:
            self.repairs["unmatched_scope_finish"] += 1
            return
        self.repairs["unclosed_scope"] += stack[-1] != record["name"]
        while stack.pop() != record["name"]:
            pass

    def _step(self, record):
        pass

    def moments(self, device):
        """Time, event, live blocks and their bytes."""
        for t, record, live in self.history:
            own = [block for block in live if block["device"] == device]
            yield t, record, own, sum(block["size"] for block in own)


def summed(blocks, key):
    totals = {}
    for block in blocks:
        totals[block[key]] = totals.get(block[key], 0) + block["size"]
    return totals
