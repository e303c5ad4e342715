"""Turns each operator call into events."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from itertools import islice
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.optim import Optimizer

from streamprof.events import Operator, OutOfMemory, Phase, Step, TensorUse
from streamprof.recording.log.file import EPOCH_OFFSET
from streamprof.recording.log.journal import UNSTAMPED, Journal, ScopePath, thread_id
from streamprof.recording.steps import StepCounter
from streamprof.recording.torch.calls import (
    NO_SCOPE,
    Attempt,
    Call,
    UserScope,
    is_inside_a_function,
    raising_frame,
    tensors_in,
    within,
)
from streamprof.recording.torch.census import take_census
from streamprof.recording.torch.devices import Gpus, out_of_memory, tensor_behind
from streamprof.recording.torch.keepers.piles import Bar
from streamprof.recording.torch.keepers.watch import KeeperWatch
from streamprof.recording.torch.models import Models, is_building_a_module
from streamprof.recording.torch.nodes import NodeSites
from streamprof.recording.torch.roles import KV_CACHE
from streamprof.recording.torch.shapes import describe
from streamprof.recording.torch.sites import ENGINE, Site, Sites
from streamprof.recording.torch.storages import PLAIN_TYPES, Origin, Storages

_current_node = torch._C._current_autograd_node
_ACCUMULATE_GRAD: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_WRITING = frozenset(
    f"aten::{name}_" for name in ("add", "addcdiv", "addcmul", "div", "fill", "lerp", "mul", "zero")
)
_MOST_UNWRITTEN = 256  # events
_OPTIMIZERS = os.path.join(os.path.dirname(torch.optim.__file__), "")
_OPTIMIZER = ("optimizer",)


class Tracer:
    """Callers hold the journal's lock, and have turned `__torch_function__` off."""

    def __init__(
        self,
        journal: Journal,
        steps: StepCounter,
        scopes: dict[int, UserScope],
        bar: Bar | None,
        has_devices: bool,
    ) -> None:
        self._journal = journal
        self._steps = steps
        self._user_scopes = scopes  # by thread
        self._has_devices = has_devices
        self.gpus = Gpus()
        self.storages = Storages(journal, self._found_device)
        self.models = Models(self.storages)
        self.sites = Sites(journal, self._module_path, self._label_inputs)
        self.keepers = KeeperWatch(journal, self.storages, bar)
        self.keepers.is_setting_up = lambda: not self.passes and is_building_a_module()
        self.operators = self.passes = 0
        self.logs_operators = True  # and the uses of tensors
        self._pass = self.sites.current_pass
        self._phase = ""
        self._before_optimizer = 0  # the last id
        self._nodes = NodeSites(thread_id())
        self._optimizer_call: Call | None = None
        self._optimizer_code: CodeType | None = None
        self._last_failure: OutOfMemory | None = None

    def catch_up(self) -> None:
        """Comes before the first operator, and after each pause."""
        take_census(self.storages, self.models)
        self.keepers.resume()
        if thread_id() == self._nodes.home:
            self._nodes.skip_unseen()
        self._optimizer_call = None

    def pause(self) -> None:
        self._nodes.unmarked.clear()
        self.keepers.pause()
        self._enter_phase("")

    def before(self, caller: FrameType | None, args: Sequence[Any]) -> Call:
        storages, journal = self.storages, self._journal
        journal.t = EPOCH_OFFSET + perf_counter_ns()
        if storages.dead:
            storages.release_dead()
        # Most of a step's operators are the optimizer's, and they all have one place.
        call = self._optimizer_call
        if call is None or caller is None or caller.f_code is not self._optimizer_code:
            call = self._locate(caller)
            if caller is not None and call.phase == "optimizer":
                self._remember_optimizer(call, caller.f_code)
        used = call.used = []
        for value in storages.sort_out(args, used):
            for tensor in tensors_in((value,)):
                self._read(tensor, call)
        return call

    def _remember_optimizer(self, call: Call, code: CodeType) -> None:
        if code.co_filename.startswith(_OPTIMIZERS):
            self._optimizer_call, self._optimizer_code = call, code

    def after(self, call: Call, name: str, args: Sequence[Any], result: Any, began: int) -> None:
        """A new tensor is written at once, in case this operator is the process's last."""
        storages, journal, ended = self.storages, self._journal, perf_counter_ns()
        journal.t = EPOCH_OFFSET + ended
        last_id = storages.last_id
        if storages.dead:
            storages.release_dead()
        outputs = (result,) if type(result) in PLAIN_TYPES else tensors_in((result,))
        if type(result) in PLAIN_TYPES and call.parameter is None:
            if name not in _WRITING:  # or it has only written to its input
                storages.track_result(result, self._origin(call, name))
        else:
            self._produce(outputs, call, name)
        if "loss" in name and call.phase != "backward":
            self._label_inputs(args[1:2])
        if call.used and self.logs_operators:
            journal.append(TensorUse(journal.t, call.used))  # type: ignore[arg-type]
        if call.has_foreign_node:
            self._nodes.unmarked[call.tid] = [weakref.ref(each) for each in outputs], call.site
        self.operators += 1
        if self.logs_operators:
            event = Operator(
                journal.t, name, None, None, call.tid, None, ended - began, ended - began
            )
            if call.phase != "optimizer":  # whose operators only repeat the parameters' shapes
                describe(event, args, outputs)
            journal.append(event)
        if storages.last_id != last_id or len(journal.events) > _MOST_UNWRITTEN:
            journal.flush()

    def after_alias(self, caller: FrameType | None) -> None:
        """A view that cannot copy only matters for its node, whose backward pass may allocate."""
        if self._nodes.is_new_at_home():
            self._nodes.made_at_home(self.sites.at(caller))

    def after_allocation(self, call: Call, result: Tensor) -> None:
        self.storages.release_dead()
        self._produce((result,), call, "inductor::empty_strided")
        self.operators += 1
        self._journal.flush()

    def after_view(
        self, caller: FrameType | None, name: str, args: Sequence[Any], result: Any
    ) -> None:
        """A view reads nothing, and mostly leaves no event. `reshape` and `to` may copy, though."""
        storages = self.storages
        self._journal.t = EPOCH_OFFSET + perf_counter_ns()
        storages.release_dead()
        outputs = (result,) if type(result) is Tensor else tensors_in((result,))
        if all(map(storages.unchanged, outputs)):
            node = _current_node()
            if type(node) is _ACCUMULATE_GRAD and self.sites.in_backward(caller) is ENGINE:
                # It keeps a gradient by detaching it.
                self.models.label_gradient(node.variable, result, self.unseen())  # type: ignore[attr-defined]
            elif node is None and self._nodes.is_new_at_home():
                self._locate(caller)
            return
        call = self._locate(caller)
        call.used = []
        if name != "aten::lift_fresh":  # by which `torch.tensor` and `from_numpy` hand theirs in
            for tensor in tensors_in(args):
                self._read(tensor, call)
        last_input = storages.last_id
        self._produce(outputs, call, name)
        if call.used and self.logs_operators and storages.last_id != last_input:
            self._journal.add(TensorUse(UNSTAMPED, tuple(call.used)))
        self._journal.flush()

    def resized(self, storage: UntypedStorage) -> None:
        self.storages.release_dead()
        call = self._locate(sys._getframe())
        self.storages.resized(storage, self._origin(call, "resize_"))
        self._journal.flush()

    def failed(self, error: BaseException, attempt: Attempt | None = None) -> None:
        """Logs `error` if it is a failed allocation. Without `attempt`, no operator runs."""
        tensors = tensors_in((*attempt.args, *attempt.kwargs.values())) if attempt else []
        event = out_of_memory(error, str(tensors[0].device) if tensors else "cpu")
        if event is None or (not attempt and self.has_logged(event)):
            return
        if attempt and event.size and event.device.startswith("cuda"):
            event.size = tensor_behind(event.size, *attempt) or event.size
        self.log_failure(event, sys._getframe() if attempt else raising_frame(error))

    def has_logged(self, event: OutOfMemory) -> bool:
        """Whether it is the last failure again, on its way out."""
        last = self._last_failure
        return last is not None and (last.message == event.message or self.was_announced(event))

    def was_announced(self, event: OutOfMemory) -> bool:
        """By CUDA's own call, which has no text."""
        last = self._last_failure
        return last is not None and last.message is None and last.device == event.device

    def log_failure(self, event: OutOfMemory, innermost: FrameType | None) -> None:
        self.storages.release_dead()
        if self._last_failure is None:  # programs that search for a batch size fail often
            self.models.label_all(self.unseen())
        self._last_failure = event
        call = self._locate(innermost)
        event.tid, event.stack = call.tid, self.sites.stack_of(call.site)
        self.report_counters()
        self._journal.add(event)
        self._journal.flush()
        self._journal.file.flush()

    def begin_step(self) -> None:
        self.storages.release_dead()
        self.report_counters()
        self._steps.begun = True
        self._optimizer_call = None  # in case the last one raised
        self.keepers.end_round(ends_step=True)
        self._journal.add(Step(UNSTAMPED, self._steps.number))

    def backward_ended(self) -> None:
        """A GPU's thread has nothing more to do, and would be left with its scopes open."""
        for tid in list(self._nodes.unmarked):
            self._nodes.mark(tid)
        self._journal.close_scopes(spared=thread_id())

    def thread_rests(self, tid: int) -> None:
        self._nodes.mark(tid)
        self._journal.move_to((), tid)

    def optimizer_begins(self) -> None:
        self._before_optimizer = self.storages.last_id

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._optimizer_call = None
        self.models.label_optimizer(optimizer, self.unseen())
        for tracked in self.storages.born_after(self._before_optimizer):
            if tracked.category == "temporary":  # state that is nested, or kept elsewhere
                self.storages.recategorize(tracked, "optimizer")
        self._enter_phase("")

    def report_counters(self) -> None:
        for event in self.gpus.readings():
            self._journal.add(event)

    def unseen(self) -> Origin:
        """For a tensor that is found by its role, though no operator of ours made it."""
        return Origin(thread_id())

    def _locate(self, caller: FrameType | None) -> Call:
        """Also opens the call's scope, and a step if one is due."""
        call, self._optimizer_call = Call(), None
        node = _current_node()
        site = self.sites.at(caller) if node is None else self.sites.in_backward(caller)
        call.tid = tid = thread_id()
        call.parameter = None
        nodes = self._nodes
        if nodes.unmarked:
            nodes.mark(tid)
        tracked = nodes.is_new(tid)
        # A closure turns gradients on again. Optimizers that work on `data` never turn them off.
        in_optimizer = site.in_optimizer and (
            not torch.is_grad_enabled() or (site.in_step_itself and not tracked and node is None)
        )
        role = site.role
        if node is None or in_optimizer:
            user = self._user_scopes.get(tid)
            module = site.module
            if in_optimizer:
                is_named = user is not None and user.path[-1:] == _OPTIMIZER
                module = () if is_named else _OPTIMIZER
                call.category, call.phase = "temporary", "optimizer"
            else:
                call.phase = self._phase_outside_backward(tracked, module)
                call.category = "activation" if tracked or module else None
                if not self._steps.begun and self._begins_a_step(tracked, module):
                    self.begin_step()
                if not site.under_backward_call:
                    self._count_round(site)
            call.scope = module if user is None else within(user, module)
        else:
            site = self._locate_backward(call, site, node)
        call.has_foreign_node = tracked and tid != nodes.home
        if tracked and tid == nodes.home:
            nodes.made_at_home(site)
        call.name = None
        # In training, what a cache holds is also saved for the backward pass.
        if role is not None and not (role is KV_CACHE and tracked):
            call.category, call.name = role
        if call.phase != self._phase:
            self._enter_phase(call.phase)
        call.site = site
        if call.scope != self._journal.open_scopes.get(tid):
            self._journal.move_to(call.scope, tid)
        return call

    def _count_round(self, site: Site) -> None:
        if site.module:
            if self._pass is self.sites.current_pass:
                return
            self._pass = self.sites.current_pass
            self.passes += 1
            site = self._pass.site
        if site.round == self.keepers.round:
            self.keepers.end_round()
        site.round = self.keepers.round

    def _phase_outside_backward(self, tracked: bool, module: ScopePath) -> str:
        enabled = torch.is_grad_enabled()
        if not module:
            if tracked:
                return "forward"
            return "evaluation" if not enabled and self._phase == "evaluation" else ""
        current = self.sites.current_pass
        if enabled or (current.is_training and is_inside_a_function()):
            current.has_gradients = True
        return "forward" if current.has_gradients else "evaluation"

    def _enter_phase(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._journal.add(Phase(phase))

    def _label_inputs(self, values: Any, depth: int = 0) -> None:
        """What a model or a loss is given is an input, unless it has another role."""
        for value in values:
            if isinstance(value, Tensor):
                for tracked in self.storages.track(value, self.unseen()):
                    if tracked.category is None:
                        self.storages.recategorize(tracked, "input")
            elif depth < 3 and type(value) in (list, tuple, dict):
                inner = value.values() if type(value) is dict else value
                self._label_inputs(islice(inner, 64), depth + 1)

    def _begins_a_step(self, tracked: bool, module: ScopePath) -> bool:
        if self._steps.number:
            return tracked or bool(module)
        # A lone step that nothing ends would keep `diagnose` from finding the loop's period.
        return tracked and self.models.has_optimizer

    def _locate_backward(self, call: Call, site: Site, node: Any) -> Site:
        """Blames the forward call that made the node, unless a checkpoint is running it again."""
        call.category, call.phase = "temporary", "backward"
        module = site.module
        if module and torch.is_grad_enabled():
            call.category = "activation"
            if site.is_lineless and (maker := self._nodes.of(node)):
                site = self.sites.recomputed(site, maker)
        elif type(node) is _ACCUMULATE_GRAD:
            parameter = node.variable  # type: ignore[attr-defined]
            call.parameter = parameter if site is ENGINE else None  # and not in a hook
            owner = self.storages.unchanged(parameter)
            module = () if owner is None else owner.module
            site = self.sites.at(sys._getframe())
        else:
            site = self._nodes.of(node) or self.sites.at(sys._getframe())
            module = site.module
        user = self._user_scopes.get(call.tid) or self._user_scopes.get(self._nodes.home, NO_SCOPE)
        inner = module if user.path[-1:] == ("backward",) else ("backward", *module)
        call.scope = user.path + inner
        return site

    def _read(self, tensor: Tensor, call: Call) -> None:
        tracked = self.storages.unchanged(tensor)
        if tracked is not None:
            if tracked.size:
                call.used.append(tracked.id)
            return
        # Compiled code, another thread or a file made it, or an old graph has saved it.
        node = _current_node()
        older = node is not None and self._nodes.is_older(node)
        origin = Origin(call.tid, preexisting=True) if older else self._origin(call, None)
        call.used += [part.id for part in self.storages.track(tensor, origin) if part.size]

    def _produce(self, outputs: Sequence[Tensor], call: Call, name: str) -> None:
        for tensor in outputs:
            if self.storages.unchanged(tensor) is None:
                self.storages.track(tensor, self._origin(call, name))
            if call.parameter is not None:
                self.models.label_gradient(call.parameter, tensor, self._origin(call, name))

    def _origin(self, call: Call, op: str | None) -> Origin:
        site = call.site
        stack = self.sites.stack_of(site) if site.stack is None else site.stack
        return Origin(call.tid, stack, op, call.category, False, call.name, (site, op))

    def _module_path(self, module: Module, caller: ScopePath) -> ScopePath:
        return self.models.entered(module, caller, self.unseen())

    def _found_device(self, device: torch.device) -> None:
        for event in self.gpus.found(device) if self._has_devices else ():
            self._journal.add(event)
