"""The operator query, from Python."""

from collections.abc import Callable, Iterable

from streamprof.collector import Collector
from streamprof.events import Operator
from streamprof.handlers.operators import OperatorHandler, Query
from streamprof.handlers.operators.query import Reduction, TimeFunction
from streamprof.pipeline import analyse
from streamprof.readers import AnyPath
from streamprof.readers.source import ReadOptions
from streamprof.snapshot.operators import OperatorTable


def watch_operators(collector: Collector, query: Query) -> OperatorHandler:
    """Has `collector` answer `query` too. After the replay, call `table(snapshot)`."""
    return collector.add(OperatorHandler(collector.live, collector.index, query))


def ops(
    path: AnyPath,
    *,
    types: str | Iterable[str] = (),
    name: str | None = None,
    input_dtype: str | None = None,
    where: Callable[[Operator], object] | None = None,
    time: str | TimeFunction = "end",
    reduce: str | Reduction = "max",
    min_time: float | None = None,
    max_time: float | None = None,
    aggregate: str | Reduction | None = None,
    aggregate_by: str | None = None,
    each_call: bool = False,
    order_by: str | None = "time",
    top: int = 0,
) -> OperatorTable:
    """Reads a trace, and returns its operators by device time and by host time.

    A call is taken if it has one of `types`, its name starts with a match of the regular
    expression `name`, an input has `input_dtype`, and `where(call)` is true.

    Its `time` runs to its "end" or only to its "kern" (the wait before the kernel), on each of its
    threads or devices; `reduce` makes those one figure. `time` may also be "earliest_start",
    "latest_end" or a function of the call's timings. `min_time` and `max_time` bound it, in
    seconds and inclusively.

    A row sums the calls of one operator; with `each_call`, it is one call. With `aggregate`, it
    reduces all calls, or those of one `aggregate_by`: "type", "name", "scope" or "shape".
    `reduce` and `aggregate` are "sum", "mean", "min", "max" or a function of a list of numbers.

    `order_by` names a column, which descends unless it starts with "+"; None keeps the order of
    appearance. `top` keeps that many rows, and 0 all. A wrong argument raises `ValueError`.
    """
    query = Query(
        types=frozenset([types] if isinstance(types, str) else types),
        name=name,
        input_dtype=input_dtype,
        where=where,
        time=time,
        reduce=reduce,
        min_time=min_time,
        max_time=max_time,
        aggregate=aggregate,
        aggregate_by=aggregate_by,
        each_call=each_call,
        order_by=order_by,
        top=top,
    )
    collector = Collector()
    handler = watch_operators(collector, query)
    return handler.table(analyse(path, collector, ReadOptions(needs_memory=False)))
