"""Every private name of PyTorch that the recorder or a dry run uses.

A name from the tables is looked up when it is first imported from here, and then kept. So the
recorder neither loads nor needs what only a dry run uses, and a call costs no look-up. Import them
at the top of a module: a missing one then raises `MissingNameError` before the program runs.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any, TypeVar

import torch

from streamprof.recording.torch.missing import MissingNameError

NamesT = TypeVar("NamesT", bound=Iterable[str])

# Classes, functions and modules. A method takes its object as the first argument.
VALUES = {
    # The dispatcher
    "DispatchKey": "torch._C.DispatchKey",
    "DispatchKeySet": "torch._C.DispatchKeySet",
    "DisableTorchDispatch": "torch._C._DisableTorchDispatch",
    "DisableTorchFunction": "torch._C.DisableTorchFunction",
    "BelowAutograd": "torch._C._AutoDispatchBelowADInplaceOrView",
    "WithoutKeys": "torch._C._ExcludeDispatchKeyGuard",
    "OpOverload": "torch._ops.OpOverload",
    "dispatch_keys": "torch._C._dispatch_keys",
    "has_kernel": "torch._C._dispatch_has_kernel_for_dispatch_key",
    "is_key_included": "torch._C._dispatch_tls_is_dispatch_key_included",
    "set_key_included": "torch._C._dispatch_tls_set_dispatch_key_included",
    "set_key_excluded": "torch._C._dispatch_tls_set_dispatch_key_excluded",
    "destroy_library": "torch.library.Library._destroy",
    # Modes
    "dispatch_modes": "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
    "count_modes": "torch._C._len_torch_dispatch_stack",
    "push_mode": "torch._C._push_on_torch_dispatch_stack",
    "pop_mode": "torch._C._pop_torch_dispatch_stack",
    "mode_in_slot": "torch._C._get_dispatch_mode",
    "FAKE_MODE_SLOT": "torch._C._TorchDispatchModeKey.FAKE",
    "function_modes": "torch.overrides._get_current_function_mode_stack",
    "DeviceContext": "torch.utils._device.DeviceContext",
    # Autograd
    "AccumulateGrad": "torch._C._functions.AccumulateGrad",
    "FunctionBase": "torch._C._FunctionBase",
    "node_classes": "torch._C._functions",
    "current_node": "torch._C._current_autograd_node",
    "next_node_number": "torch._C._autograd._get_sequence_nr",
    "is_forward_grad_enabled": "torch._C._is_fwd_grad_enabled",
    "set_grad_enabled": "torch._C._set_grad_enabled",
    # Tensors and storages
    "TensorBase": "torch._C.TensorBase",
    "StorageBase": "torch._C.StorageBase",
    "FakeTensor": "torch._subclasses.FakeTensor",
    "is_view": "torch.Tensor._is_view",
    "has_storage": "torch._C._has_storage",
    "tensor_holders": "torch.Tensor._use_count",
    "storage_holders": "torch._C._storage_Use_Count",
    "storage_at": "torch._C._construct_storage_from_data_pointer",
    "swap_memory": "torch.UntypedStorage._swap_data_ptr_",  # 2.10 lacks it
    "make_wrapper": "torch.Tensor._make_wrapper_subclass",
    "suggest_memory_format": "torch._prims_common.suggest_memory_format",
    "device_constructors": "torch.utils._device._device_constructors",
    "methods_of_lazy_tensors": "torch.nn.parameter.UninitializedTensorMixin._allowed_methods",
    # Readers of a tensor's fields that run none of a subclass's code
    "native_holders": "torch._C.TensorBase._use_count",
    "read_base": "torch._C.TensorBase._base.__get__",
    "read_version": "torch._C.TensorBase._version.__get__",
    # Functions that are recognized on Python's stack
    "BACKWARD_CALL": "torch.autograd.graph._engine_run_backward.__code__",
    "MODULE_CALL": "torch.nn.Module._wrapped_call_impl.__code__",
    "INNER_MODULE_CALL": "torch.nn.Module._call_impl.__code__",
    # The compiler
    "dynamo": "torch._dynamo",
    "guards": "torch._C._dynamo.guards",
    "SKIP_FRAME": "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "COMPILE_FRAME": "torch._C._dynamo.eval_frame._FrameAction.DEFAULT",
    "FrameStrategy": "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "set_frame_strategy": "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "FrameResult": "torch._dynamo.types.ConvertFrameReturn",
    "call_handlers": "torch._dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers",
    "trace_rules": "torch._dynamo.trace_rules",
    "CudaInterface": "torch._dynamo.device_interface.CudaInterface",
    "aot_config": "torch._functorch.config",
    "inductor_config": "torch._inductor.config",
    "scheduler": "torch._inductor.scheduler",
    "fake_tensors": "torch._subclasses.fake_tensor",
    "fake_shortcuts": "torch._subclasses.fake_tensor._DISPATCH_META_HANDLERS",
    "FunctionalMode": "torch._subclasses.functional_tensor.FunctionalTensorMode",
    "ProxyMode": "torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode",
    "without_modes": "torch.utils._python_dispatch._disable_current_modes",
    # Only where `torch.distributed` is available
    "fake_backend": "torch.testing._internal.distributed.fake_pg",
    "HashStore": "torch._C._distributed_c10d.HashStore",
    "work_from_future": "torch._C._distributed_c10d._create_work_from_future",
    # The rest
    "attention_order": "torch._C._get_sdp_priority_order",
    "cudnn_module": "torch.backends.cudnn.m",
    "python_kernels": "torch.library._impls",
    "tree_leaves": "torch.utils._pytree.tree_leaves",
    "tree_map_only": "torch.utils._pytree.tree_map_only",
}

# Functions that read this attribute of their argument. The path leads through an example.
ATTRIBUTES = {
    "key_of": "torch.UntypedStorage._cdata",
    "base_of": "torch.Tensor._base",
    "schema_of": "torch.ops.aten.add.Tensor._schema",
    "runner_of": "torch.ops.aten.add.Tensor._op",
    "runner_by_key_of": "torch.ops.aten.add.Tensor._op_dk",
    "children_of": "torch.nn.Module()._modules",
    "parameters_of": "torch.nn.Module()._parameters",
    "buffers_of": "torch.nn.Module()._buffers",
}

# Functions that call this method of their argument, whatever its class.
METHODS = {"number_of_node": "torch._C._functions.AccumulateGrad._sequence_nr"}

# Names that are used as text.
NAMES = {
    "CHILDREN": "torch.nn.Module()._modules",
    "PARAMETERS": "torch.nn.Module()._parameters",
    "BUFFERS": "torch.nn.Module()._buffers",
    "BACKWARD_HOOKS": "torch._C.TensorBase._backward_hooks",
    "ACCUMULATION_HOOKS": "torch._C.TensorBase._post_accumulate_grad_hooks",
    "COO_INDICES": "torch.Tensor._indices",
    "COO_VALUES": "torch.Tensor._values",
    "UNTYPED": "torch.Tensor()._typed_storage()._untyped_storage",
    "CPU_ALLOCATOR": "torch._C._dynamo.guards._empty_strided_cpu",
    "CUDA_ALLOCATOR": "torch._C._dynamo.guards._empty_strided_cuda",
    "SAVED_SELF": "torch._C._functions.MulBackward0._raw_saved_self",
}

# What is patched, each as its owner and its name.
TARGETS = {
    "RUN_BACKWARD": "torch.autograd._engine_run_backward",
    "CALL_MODULE": "torch.nn.Module._call_impl",
    "INFERENCE_MODE": "torch._C._InferenceMode",
    "LOADER_ITERATOR": "torch.utils.data.DataLoader._get_iterator",
    "IS_MASK_ALIGNED": "torch._nested_tensor_from_mask_left_aligned",
    "PRINT_TENSOR": "torch._tensor_str._tensor_str",
    "TRUNCATED_NORMAL": "torch.nn.init._no_grad_trunc_normal_",
    "MAKE_WRAPPER": "torch.Tensor._make_wrapper_subclass",
    "GROUP_TENSORS": "torch._C._group_tensors_by_device_and_dtype",
    "PARSE_TO": "torch._C._nn._parse_to",
    "PACK_SEQUENCE": "torch._VF._pack_padded_sequence",
    "PICKLE_TENSOR": "torch.Tensor._reduce_ex_internal",
    "REBUILD_V2": "torch._utils._rebuild_tensor_v2",
    "REBUILD_V3": "torch._utils._rebuild_tensor_v3",
    "CHECKPOINT_BEGINS": "torch.utils.checkpoint._get_autocast_kwargs",
    "SCALER_BEGINS": "torch.amp.GradScaler._lazy_init_scale_growth_tracker",
    "VERIFY_PARAMETERS": "torch.distributed._verify_params_across_processes",
    "GET_ACCELERATOR": "torch._C._get_accelerator",
    "CUDA_IS_INITIALIZED": "torch.cuda._initialized",
    "CUDA_INIT": "torch.cuda._lazy_init",
    "CUDA_CALL_LATER": "torch.cuda._lazy_call",
    "RANDOM_INIT": "torch.cuda.random._lazy_init",
    "RANDOM_CALL_LATER": "torch.cuda.random._lazy_call",
    "EXCHANGE_DEVICE": "torch.cuda._exchange_device",
    "MAYBE_EXCHANGE_DEVICE": "torch.cuda._maybe_exchange_device",
    "MAKE_SUBCLASS": "torch.Tensor._make_subclass",
    "CONVERT_FRAME": "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__",
    "TRACE_FRAME": "torch._dynamo.convert_frame._compile",
    "IS_FROM_TORCH": "torch.fx.graph._is_from_torch",
    "TRACE_OPTIMIZER": "torch._dynamo.variables.optimizer.OptimizerVariable.call_method",
    "TRACE_LAZY_MODULE": "torch._dynamo.variables.nn_module.initialize_lazy_module",
    "COMPILE_FX": "torch._inductor.compile_fx.compile_fx",
    "COMPILE_GRAPH": "torch._inductor.compile_fx._compile_fx_inner",
    "CAPTURE_GRAPH": "torch._inductor.compile_fx.cudagraphify",
    "TELL_OF_BACKWARD": "torch._inductor.output_code.maybe_handle_backward_generation",
    "LOAD_WRAPPER": "torch._inductor.graph.GraphLowering._compile_to_module_lines",
    "SIZE_AS_TEXT": "torch._inductor.codegen.wrapper.sympy_str",
    "TRITON_HASH": "torch.utils._triton.triton_hash_with_backend",
}
# A module that is slow to import, and a method in it. They are checked when they are patched.
STAGER_MODULE = "torch.distributed.checkpoint._state_dict_stager"
STAGE_STORAGE = "_stage_untyped_storage"
# In `default_planner` and `utils` of `torch.distributed.checkpoint`.
VALIDATE_PLAN, CHECKPOINT_RANKS = "_validate_global_plan", "_DistWrapper"

# Optional names, on which no figure depends. Tests hold them against PyTorch's source.

# Children that stay out of a module's path, and the mark of `DataParallel`'s copies.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
IS_REPLICA = "_is_replica"
# Under these folders, PyTorch's dispatch state is in mid-change.
DISPATCHERS = "_ops _dynamo _inductor _functorch _subclasses _higher_order_ops _library fx jit"
FAKE_TENSORS_PACKAGE = "torch._subclasses."
# The modules that decide, once, whether there is a Triton.
TRITON_PROBES = (
    "torch.utils._triton",
    "torch._inductor.runtime.triton_compat",
    "torch._inductor.runtime.hints",
)
JAGGED_ATTENTION = "torch.nested._internal.sdpa"  # a module, which picks the kernel
HOOKS_SUFFIX = "_hooks"
# A module of `DTensor`, and a function in it that a dry run calls less often.
SHARDING_RULES = "torch.distributed.tensor._sharding_prop"
MARK_STRIDES = "_propagate_use_strided_shard_flag"
RESULT_SHAPES = "_propagate_tensor_meta_non_cached"  # and a method
# Inductor's allocators in `guards`, for devices that not every version knows.
OTHER_ALLOCATORS = ("_empty_strided_cpu_pinned", "_empty_strided_xpu", "_empty_strided_mtia")
# In `torch.cuda.memory`. A script cannot call them if they are gone.
RECORD_HISTORY, DUMP_SNAPSHOT, SNAPSHOT = "_record_memory_history", "_dump_snapshot", "_snapshot"
# In `native`, but only in a CUDA build.
native = torch._C
SET_ALLOCATOR_SETTINGS = "_accelerator_setAllocatorSettings"  # in every build
IS_HISTORY_ON = "_cuda_isHistoryEnabled"
HISTORY_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
OBSERVE_FAILURES = "_cuda_attach_out_of_memory_observer"
IS_CACHING = "_cuda_cudaCachingAllocator_is_enabled"
CUDA_SETTINGS = (
    "_cuda_CUDAAllocator_AllocatorState",
    "_cuda_getCurrentRawStream",
    "_set_cached_tensors_enabled",
    "_cuda_canDeviceAccessPeer",
    "_cuda_clearCublasWorkspaces",
    "_cuda_get_cudnn_benchmark_limit",
    "_cuda_set_cudnn_benchmark_limit",
    "_cuda_get_sync_debug_mode",
    "_cuda_set_sync_debug_mode",
    "_host_emptyCache",
)
# Without a rule of its own, such an operator is run by its meta kernel or refused by name.
COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp")
ALL_REDUCE, INTO_ONE_TENSOR = "allreduce_", ("_allgather_base_", "_reduce_scatter_base_")
FOREACH_PREFIX, NESTING_PREFIX = "_foreach_", "_nested_tensor_from"


def _find(path: str) -> Any:
    found: Any = torch
    for step in path.split(".")[1:]:
        name = step.removesuffix("()")
        if isinstance(found, ModuleType) and not hasattr(found, name):
            try:
                found = importlib.import_module(f"{found.__name__}.{name}")
            except ImportError as error:
                raise MissingNameError(path) from error
        elif hasattr(found, name):
            found = getattr(found, name) if name == step else getattr(found, name)()
        else:
            raise MissingNameError(path.replace("()", "").partition(".__")[0])
    return found


def __getattr__(name: str) -> Any:
    table = next((t for t in (VALUES, ATTRIBUTES, METHODS, NAMES, TARGETS) if name in t), None)
    if table is None:
        raise AttributeError(f"the tables of private names have no {name}")
    found = _find(table[name])
    owner, _, last = table[name].rpartition(".")
    last = sys.intern(last)
    if table is ATTRIBUTES:
        found = attrgetter(last)
    elif table is METHODS:
        found = methodcaller(last)
    elif table is NAMES:
        found = last
    elif table is TARGETS:
        found = _find(owner), last
    globals()[name] = found
    return found


def operator(name: str) -> Any:
    """From `softmax`, `softmax.int` or `aten::softmax.int`."""
    return _find("torch.ops." + (name.replace("::", ".") if "::" in name else f"aten.{name}"))


def operators(names: NamesT) -> NamesT:
    """Checks a table's names, since a renamed operator would switch its rule off."""
    for name in names:
        operator(name)
    return names


def operator_name(name: str) -> str:
    operator(name)
    return name


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """Without the warning that the class is deprecated."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def compiled_modules() -> list[ModuleType]:
    """Those that Inductor has written and loaded."""
    cache = sys.modules.get("torch._inductor.codecache")
    if cache is None or getattr(cache.__spec__, "_initializing", False):  # on another thread
        return []
    return list(_find("torch._inductor.codecache.PyCodeCache.modules"))


def leave_the_graph() -> None:
    """Has `torch.compile` run the rest of the caller eagerly. Only then is Dynamo loaded."""
    if torch.compiler.is_compiling() and hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break()


class DispatchMode(_find("torch.utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or compiled functions would run eagerly, and stay so."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would wrap each call, and import Dynamo to do so."""
        return False
