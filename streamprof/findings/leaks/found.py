"""A leak that has been found at one site, and the findings that several of them make."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from streamprof.base.text import OTHER, shorten
from streamprof.events import Retainer
from streamprof.events.tensors import BATCH_CATEGORIES, CARRYING_OPERATORS
from streamprof.findings.sites import MOST_SITES, SiteKey, callers, sites_of
from streamprof.growth.trend import Trend
from streamprof.handlers.pools import BLOCK_ALIGNMENT
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Finding, Growth, Site

_METRICS = re.compile(r"(?:^|[/\\])(?:torchmetrics|torcheval|ignite[/\\]metrics)[/\\]")
STATE = frozenset({"parameter", "buffer", "optimizer", "gradient", "kv_cache", "communication"})
MOST_FINDINGS = 5  # on one device
MAX_TEXT = 1000
_CHIEF_SHARE, _SCRAP = 1 / 3, 1 / 20
_GATHERS_LOGITS = "trainer_pt_utils.py"  # in an evaluation by the Trainer of transformers


class Leak(NamedTuple):
    """A site that has gained something. Its `trend` says whether that is a leak."""

    trend: Trend
    site: SiteKey
    growth: Growth
    example: Tensor
    tensors: list[Tensor]
    since: int  # the time of the first
    retainer: Retainer | None = None

    @property
    def keeper(self) -> str | None:
        return self.retainer.keeper if self.retainer else None

    def share(self, part: list[Tensor], parts: list[list[Tensor]]) -> "Leak":
        size, whole = sum(map(taken, part)), sum(taken(t) for each in parts for t in each)
        trend = self.trend._replace(
            bytes=self.trend.bytes * size // whole, rate=self.trend.rate * size / whole
        )
        example = self.example if self.example in part else part[-1]
        return self._replace(trend=trend, example=example, tensors=part)


def growing(gains: Iterable[Leak]) -> list[Leak]:
    return [leak for leak in gains if leak.trend.verdict == "growing"]


def taken(tensor: Tensor) -> int:
    """With the allocator's rounding, where the input shows its block: a scalar takes 512 bytes."""
    block, size = tensor.event.block, tensor.size
    return size if block is None else max(min(block, size + -size % BLOCK_ALIGNMENT), size)


def settled(gains: Iterable[Leak], is_over: bool = False) -> list[Leak]:
    """One device's gains, after the exemptions that their retainers and neighbours show."""
    found = list(gains)
    replaced = [tensor for leak in found if leak.trend.is_replaced for tensor in leak.tensors]
    inputs_grow = any(t.category in BATCH_CATEGORIES and not _is_carried(t) for t in replaced)
    for at, leak in enumerate(found):
        trend, event = leak.trend, leak.retainer or Retainer("", ())
        tensors = leak.tensors or [leak.example]
        if trend.is_replaced:
            is_carried = any(map(_is_carried, tensors))
            # Readings are too few to show a pattern, so there an unknown operator may be a cat.
            is_cat = is_carried and (bool(event.readings) or any(t.event.op for t in tensors))
            is_regular = is_cat or (trend.even and trend.additions > 2)
            trend = trend.unless("high_water", trend.verdict == "undecided" and not is_regular)
            trend = trend.unless("larger_batches", inputs_grow and not is_carried)
        is_full = event.bound is not None and (event.length or 0) >= event.bound
        trend = trend.unless("at_bound", is_full)
        # A library gathered it in a call that has returned, as `generate` does its scores.
        is_gathered = event.kinds == ("container", "library") and leak.growth.period is not None
        is_result = is_gathered or _gains_a_token(leak)
        found[at] = leak._replace(trend=trend.unless("result", is_over and is_result))
    return found


def _gains_a_token(leak: Leak) -> bool:
    """Each row of the model's own input does, in a loop that generates."""
    event = leak.example.event
    are_tokens = event.dtype == "int64" and leak.example.category == "input"
    column = leak.example.size // max((event.shape or (1,))[-1], 1)
    return are_tokens and leak.trend.is_replaced and round(leak.trend.rate) == column


def _is_carried(tensor: Tensor) -> bool:
    return tensor.event.op in CARRYING_OPERATORS


def without_numbers(scope: str) -> str:
    return re.sub(r"\d+", "*", scope)


def shared_site(sites: Sequence[SiteKey]) -> SiteKey:
    """What they have in common, whatever numbers their scopes carry."""
    scopes, lines = map(set, zip(*sites, strict=True))
    paths = zip(*(without_numbers(scope).split("/") for scope in scopes), strict=False)
    alike = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, paths))
    return alike if len(scopes) > 1 else scopes.pop(), "" if len(lines) > 1 else lines.pop()


def grouped(leaks: Iterable[Leak]) -> list[list[Leak]]:
    """A finding's worth for each retainer or site. Of many sites, all but the chief share one."""
    shares: dict[str | None, list[Leak]] = defaultdict(list)
    for leak in sorted(leaks, key=lambda leak: (-leak.trend.rate, leak.site)):
        whole = next((k for k, group in shares.items() if k and _is_part(leak, group)), None)
        shares[whole or leak.keeper].append(leak)
    rest = shares.pop(None, [])
    alone, rate = len(rest), sum(leak.trend.rate for leak in rest)
    if alone > MOST_FINDINGS:
        alone = sum(leak.trend.rate >= _CHIEF_SHARE * rate for leak in rest)
    return [*shares.values(), *([leak] for leak in rest[:alone]), *filter(None, [rest[alone:]])]


def _is_part(leak: Leak, group: list[Leak]) -> bool:
    """Of their metric, of an entry of their container, or a nameless scrap of their graph."""
    chief = group[0]
    if leak.keeper and chief.keeper:
        are_siblings = leak.keeper.rpartition(".")[0] == chief.keeper.rpartition(".")[0] != ""
        is_state = are_siblings and any(map(_is_stored_by_metric, (leak, chief)))
        return is_state or bool(re.match(rf"{re.escape(chief.keeper)}\[\d+\]", leak.keeper))
    is_graph = chief.retainer is not None and chief.retainer.kinds[:1] == ("graph",)
    is_scrap = is_graph and leak.trend.rate < _SCRAP * sum(x.trend.rate for x in group)
    return is_scrap and any(x.site[1] == leak.site[1] for x in group)


def _is_stored_by_metric(leak: Leak) -> bool:
    return bool(leak.retainer and _METRICS.search(leak.retainer.stored_at or ""))


def _cause(leaks: Sequence[Leak], stacks: StackTable) -> str | None:
    chief, retainer = leaks[0], leaks[0].retainer
    # A metric of the user's own is called through the library's base class.
    frames = stacks.frames(chief.example.event.stack)
    if _is_stored_by_metric(chief) or any(_METRICS.search(frame.file) for frame in frames):
        return "metric"
    if retainer and retainer.kinds and retainer.kinds[0] != "container":
        return shorten(retainer.kinds[0], MAX_TEXT)
    if any(each.file.endswith(_GATHERS_LOGITS) for each in frames):
        return "trainer"
    # A parameter that no module owns has no name.
    if any(x.example.category == "parameter" and x.example.given_name for x in leaks):
        return "model"
    if chief.example.category == "optimizer":
        return "optimizer"
    if chief.growth.pattern == "replaced":
        return "replaced"
    return "container" if retainer else "many_sites" if len(leaks) > 1 else None


def _whole(*leaks: Leak) -> int:
    return max(round(sum(leak.trend.rate for leak in leaks)), 1)


def finding_of(kind: str, leaks: Sequence[Leak], t: int, stacks: StackTable) -> Finding:
    """Of one of the groups that `grouped` makes."""
    growth, (scope, line) = leaks[0].growth, shared_site([leak.site for leak in leaks])
    # Of a graph's tensors, the one made last holds the others.
    example = max((leak.example for leak in leaks), key=lambda tensor: tensor.serial)
    size, tensors = sum(x.trend.bytes for x in leaks), [t for x in leaks for t in x.tensors]
    padding = sum(taken(tensor) - tensor.size for tensor in tensors if tensor.event.block)
    rounding = padding and size * padding // sum(map(taken, tensors))
    finding = Finding(
        kind,
        example.device.name,
        size,
        scope=scope if example.serial else None,
        line=line if line not in ("", OTHER) else None,
        bytes_per_step=_whole(*leaks),
        steps_inferred=growth.period is not None,
        t=t,
        sites=[Site(*leak.site, leak.trend.bytes, _whole(leak)) for leak in leaks[:MOST_SITES]],
        tensors=[example.info()] if example.serial else [],
        figures={"rounding": rounding} if rounding and growth.pattern != "reported" else {},
        cause=_cause(leaks, stacks),
        callers=callers(example, stacks),
        growth=replace(growth, sites=sum(leak.growth.sites for leak in leaks)),
    )
    if growth.pattern == "reported":  # the recorder measured all of the retainer's sites as one
        finding.sites = sites_of(leaks[0].tensors, stacks)
    if event := leaks[0].retainer:
        finding.keeper, finding.keeper_path = event.keeper, event.path
        finding.stored_at, finding.stored_in = event.stored_at, event.stored_in
        finding.stored_from = event.stored_from
        if event.bound and event.bound_bytes and finding.growth:
            finding.growth.bound, finding.figures["bound"] = event.bound, event.bound_bytes
        if event.view_bytes:
            finding.figures["view"] = event.view_bytes
    return finding
