"""Makes a collector for the questions that a command asks."""

from collections.abc import Iterable
from pkgutil import resolve_name

from streamprof.base.plugins import HANDLERS, load_plugins
from streamprof.findings import FINDINGS
from streamprof.handlers import FIGURES
from streamprof.handlers.flow import FlowHandler
from streamprof.ledger.collector import Collector
from streamprof.ledger.handler import Handler, Settings

Questions = Iterable[type[Handler]]


def figures() -> Questions:
    """For a command that shows no findings."""
    return [*map(resolve_name, FIGURES)]


def everything() -> Questions:
    """The figures, the findings, and what other packages add."""
    outside = load_plugins(HANDLERS, _is_handler, "a subclass of streamprof.Handler").values()
    return [*figures(), *map(resolve_name, FINDINGS), *outside]


def _is_handler(found: object) -> bool:
    return isinstance(found, type) and issubclass(found, Handler)


def new_collector(
    questions: Questions | None = None,
    *,
    top: int = 20,
    capacity: int | None = None,
    drawn: bool = True,
) -> Collector:
    """A command that neither draws nor saves its snapshot is quicker without `drawn`."""
    collector = Collector(Settings(top, capacity), everything() if questions is None else questions)
    if not drawn:
        collector.need(FlowHandler).is_drawn = False
        if questions is None:
            from streamprof.changes.engine.handler import OptionsHandler

            collector.need(OptionsHandler).lists_all = False
    return collector
