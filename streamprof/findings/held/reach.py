"""Which idle tensors a user could free, by dropping a reference in their own code."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile

from streamprof.events import Frame
from streamprof.events.frames import is_user_frame
from streamprof.findings.held.uses import Saving
from streamprof.findings.leaks.clock import MODEL_PHASES, IterationClock
from streamprof.findings.sites import SiteKey, site_key
from streamprof.growth.trend import FEWEST
from streamprof.handlers.passes import Passes
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.predict.whatif.references import common
from streamprof.snapshot import Device

_LEAST_SHARE = 0.75  # of a saving's idle bytes
_COMPILED_BUFFER = "inductor::"  # begins the operator of what a compiled region allocates


def is_compiled(device: Device) -> bool:
    """A fused kernel's reads are no uses, so any tensor might still be needed."""
    return any(name.startswith(_COMPILED_BUFFER) for name in device.peak.by_name)


def _is_worked_through(tensors: list[Tensor]) -> bool:
    """Each is read after all are made, in order and outside any step, as by a conversion."""
    uses = [t.last_use for t in sorted(tensors, key=lambda t: t.serial) if t.last_use]
    serials = [serial for serial, _, step in uses if step is None]
    is_whole = len(serials) == len(tensors) and serials == sorted(serials)
    is_loaded = tensors[0].event.op == "aten::set_"  # a checkpoint has advice of its own
    return is_whole and not is_loaded and serials[0] > max(tensor.serial for tensor in tensors)


class Reach:
    def __init__(
        self, device: DeviceState, stacks: StackTable, clock: IterationClock, passes: Passes
    ) -> None:
        self._device, self._stacks, self._clock, self._passes = device, stacks, clock, passes

    def covers(self, saving: Saving) -> bool:
        sites: dict[SiteKey, list[Tensor]] = defaultdict(list)
        for tensor, _ in saving.idle:
            sites[site_key(tensor, self._stacks)].append(tensor)
        named = (t for each in sites.values() if not self._is_a_collection(each) for t in each)
        within = sum(tensor.size for tensor in named if self._can_be_dropped(tensor))
        return within >= _LEAST_SHARE * sum(tensor.size for tensor, _ in saving.idle)

    def is_without_gradients(self, saving: Saving) -> bool:
        largest = max((tensor for tensor, _ in saving.idle), key=lambda tensor: tensor.size)
        return self._clock.at(largest.serial).phase == "evaluation"

    def _is_a_collection(self, tensors: list[Tensor]) -> bool:
        """Nobody knows beforehand which entries of a replay buffer or a cache go unused."""
        if len({tensor.step for tensor in tensors}) > 2:
            return True
        is_in_a_graph = self._clock.at(tensors[0].serial).phase == "forward"
        is_known = self._clock.now.passes > 0 or tensors[0].event.op is not None
        return (
            len(tensors) >= FEWEST
            and is_known
            and not is_in_a_graph
            and tensors[0].category != "gradient"
            and not _is_worked_through(tensors)
        )

    def _can_be_dropped(self, tensor: Tensor) -> bool:
        phase = self._clock.at(tensor.serial).phase
        if tensor.category == "gradient":
            return True
        if phase in ("backward", "optimizer") or tensor.category == "kv_cache":
            return False
        retainers = (
            self._was_saved,
            self._is_put_aside,
            self._is_within_one_line,
            self._is_argument,
            self._is_the_loss,
            self._is_inside_a_library,
        )
        return not any(keeps(tensor) for keeps in retainers)

    def _is_the_loss(self, tensor: Tensor) -> bool:
        """`backward()` is called on it. That of `mse_loss` has its elements' whole storage."""
        peak, use = self._device.peak_tensor, tensor.last_use
        if peak is None or use is None:
            return False
        born, used, then = map(self._clock.at, (tensor.serial, use[0], use[0] + 1))
        is_seed = (born.phase, used.phase, then.phase) == ("forward", "", "backward")
        return is_seed and then == self._clock.at(peak.serial)

    def _was_saved(self, tensor: Tensor) -> bool:
        """Autograd freed it, in the middle of a backward pass."""
        if (end := tensor.freed_after) is None:
            return False
        freed = self._clock.at(end)
        return freed.phase == "backward" and self._clock.at(end + 1) == freed

    def _is_put_aside(self, tensor: Tensor) -> bool:
        """Filled and never read, as a copy of the best weights so far is."""
        born, use = self._clock.at(tensor.serial), tensor.last_use
        is_deep_copy = tensor.event.op == "aten::set_"  # which takes one more birth
        is_unread = use is not None and use[0] <= tensor.serial + is_deep_copy
        return is_unread and born.passes > 0 and (is_deep_copy or not born.phase)

    def _is_within_one_line(self, tensor: Tensor) -> bool:
        """From its last use to the peak, the function that has it stood on one line."""
        peak, use = self._device.peak_tensor, tensor.last_use
        if peak is None or use is None or use[0] not in self._before_the_peak:
            return False
        reader, shared = self._before_the_peak[use[0]]
        born = self._stacks.frames(tensor.event.stack)[::-1]
        holders = (n for n, frame in enumerate(reader) if is_user_frame(frame))
        innermost = max(holders, default=len(reader))
        return min(len(common(born, reader)), innermost, len(born) - 1) < shared

    @cached_property
    def _before_the_peak(self) -> dict[int, tuple[tuple[Frame, ...], int]]:
        """By birth: its calls, and how many of them stay as they are up to the peak."""
        peak = self._device.peak_tensor
        record = next(
            (r for r in self._passes.records(self._device).values() if r.tensor is peak), None
        )
        if (
            peak is None
            or record is None
            or self._clock.at(peak.serial).phase not in ("", "evaluation")
        ):
            return {}
        found = {}
        shared = self._stacks.frames(peak.event.stack)[::-1]
        for tensor in reversed(self._passes.tensors(self._device, record.within)):
            if record.within.first < tensor.serial <= peak.serial:
                path = self._stacks.frames(tensor.event.stack)[::-1]
                shared = common(shared, path)
                found[tensor.serial] = path, len(shared)
        return found

    def _is_inside_a_library(self, tensor: Tensor) -> bool:
        """Its function runs the model itself, and is still running at the peak, as `encode` is."""
        if (peak := self._device.peak_tensor) is None:
            return False
        frames = self._stacks.frames(tensor.event.stack)
        inner = list(takewhile(lambda frame: not is_user_frame(frame), frames))
        outer = frames[len(inner) :]
        called = next((each for each in reversed(inner) if "wrap" not in each.name), None)
        if not outer or called is None or "forward" in called.name:
            return False
        at_peak = self._stacks.frames(peak.event.stack)
        return at_peak[-len(outer) :] == outer and any(
            (each.file, each.name) == (called.file, called.name) for each in at_peak
        )

    def _is_argument(self, tensor: Tensor) -> bool:
        """Python holds a model's input until the call returns, whether or not it has a name."""
        peak, use = self._device.peak_tensor, tensor.last_use
        if tensor.category != "input" or peak is None or use is None or not peak.scope:
            return False
        running = self._clock.at(peak.serial)
        return running.phase in MODEL_PHASES and self._clock.at(use[0]) == running
