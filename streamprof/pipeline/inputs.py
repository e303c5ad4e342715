"""Whatever a user means by one run: a file, a pipe, the parts of a rotated log, a saved result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from streamprof.base.errors import ForeignError
from streamprof.base.paths import STDIN, AnyPath, display_name, rotated_from
from streamprof.pipeline.joining import Joint
from streamprof.pipeline.rotation import Part, earlier_parts, has_gap
from streamprof.readers import LOG, Batches, no_plan, open_file, read_events
from streamprof.readers.io.source import Progress, ReadOptions, Source, open_source
from streamprof.snapshot import Snapshot
from streamprof.snapshot.heap import HeapView
from streamprof.snapshot.plan import Plans


class Input:
    """It is read once. `name`, `format` and the rest are known from then on."""

    def __init__(
        self, path: AnyPath, options: ReadOptions | None = None, progress: Progress | None = None
    ) -> None:
        self.path = path
        self.options = options or ReadOptions()
        self.name = display_name(path)
        self.format = LOG
        self.saved: Snapshot | None = None  # the result, where the file held one
        self.heap: HeapView | None = None  # of a compiled program, if `options` ask for them
        self.plans: Plans | None = None
        self._progress = progress

    def batches(self, detail: bool, accept_saved: bool = False) -> Batches:
        """The run's events. With `accept_saved`, a file that holds a result may give none."""
        options = replace(self.options, detail=self.options.detail or detail)
        path = Path(self.path)
        parts = [] if str(self.path) == STDIN else earlier_parts(path)
        if parts:
            yield from self._joined(parts, options)
            return
        with self._opened(options) as source:
            reader = self.format.reader
            if accept_saved and hasattr(reader, "saved"):
                self.saved = reader.saved(source, options)
                if self.saved is not None:
                    return
            batches = read_events(source, self.format, options)
            if self.format is LOG:
                batches = Joint(alone=rotated_from(path) is not None, only_part=True).part(batches)
            for batch in batches:
                self.heap, self.plans = source.heap, source.plans
                yield batch

    @contextmanager
    def _opened(self, options: ReadOptions) -> Iterator[Source]:
        only_plans = options.plans and not options.needs_memory
        try:
            with open_file(self.path, options, self._progress) as (source, self.format):
                self.name = source.name
                if only_plans and not self.format.compiled:
                    raise no_plan(source.name)
                yield source
        except ForeignError as error:
            if only_plans and Path(self.path).is_file() and Path(self.path).stat().st_size:
                raise no_plan(self.name) from error
            raise

    def _joined(self, parts: list[Part], options: ReadOptions) -> Batches:
        joint = Joint()
        joint.was_rotated = True
        for path in (*(part.path for part in parts), Path(self.path)):
            with open_source(path, self._progress) as source:
                yield from joint.part(read_events(source, LOG, options, sure=True))
            if has_gap(parts):
                yield joint.lost()

    def named(self, snapshot: Snapshot) -> Snapshot:
        """Fills in what the input's header left out."""
        snapshot.name = snapshot.name or Path(self.name).name
        snapshot.source = snapshot.source or self.format.name
        return snapshot
