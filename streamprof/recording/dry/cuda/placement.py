"""Shows Python `cuda:0` where C++ has the pretend device, and turns it back on the way in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel
from torch.utils._pytree import tree_map_only

from streamprof.recording.dry import remarks
from streamprof.recording.dry.hollow.storage import CUDA, HOST, PRETEND, on_gpu, true_device
from streamprof.recording.dry.patching import around, replace

Original = Callable[..., Any]

_TYPED_TENSORS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool")


def inward(device: Any) -> Any:
    """The device that C++ must be given. Anything that is no device stays as it is."""
    if type(device) is int:
        device = torch.device("cuda", device)
    if not isinstance(device, str | torch.device) or device == PRETEND:
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    if device.index:
        remarks.note(f"What the script puts on {device} is counted on cuda:0.")
    return PRETEND


def outward(device: torch.device) -> torch.device:
    return CUDA if device == PRETEND else device


def install() -> None:
    replace(
        Tensor,
        device=property(lambda tensor: outward(true_device(tensor))),
        is_cuda=property(on_gpu),
        is_cpu=property(lambda tensor: true_device(tensor) == HOST),
        get_device=lambda tensor: 0 if on_gpu(tensor) else -1,
        cuda=_cuda,
        cpu=lambda tensor, **kwargs: tensor.to(HOST, **kwargs),
        pin_memory=lambda tensor, device=None: tensor,
    )
    around(Tensor, "to")(_to)
    around(Tensor, "type")(_type)
    around(Tensor, "new_tensor")(_new_tensor)
    around(Tensor, "new")(_new)
    around(torch, "tensor", "as_tensor", "asarray")(_from_data)
    for name in _TYPED_TENSORS:
        replace(torch.cuda, **{f"{name}Tensor": _typed_tensor(name)})

    wrapper_subclass = Tensor._make_wrapper_subclass

    def make_wrapper_subclass(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = inward(kwargs["device"])
        return wrapper_subclass(*args, **kwargs)

    replace(Tensor, _make_wrapper_subclass=staticmethod(make_wrapper_subclass))

    @around(torch._C, "_group_tensors_by_device_and_dtype")
    def grouped(original: Original, *args: Any) -> Any:
        return {(outward(key[0]), key[1]): group for key, group in original(*args).items()}

    @around(DataParallel, "scatter")
    def scatter(_: Original, module: Any, inputs: Any, kwargs: Any, devices: Any) -> Any:
        remarks.note("DataParallel ran on one GPU.")
        inputs, kwargs = tree_map_only(Tensor, _cuda, (inputs, kwargs or {}))
        return (inputs,), (kwargs,)


def _to(original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (inward(args[0]), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = inward(kwargs["device"])
    return original(tensor, *args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return tensor.to(CUDA if device is None else device, **kwargs)


def _type(original: Original, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = original(tensor)
        return name.replace("torch.", "torch.cuda.") if on_gpu(tensor) else name
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        dtype = getattr(torch.cuda, dtype.removeprefix("torch.cuda."))
    if isinstance(dtype, _TypedTensor):
        return tensor.to(CUDA, dtype.dtype)
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    return original(tensor.cpu(), dtype, *args, **kwargs)


def _from_data(original: Original, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """These move their result with the dispatch mode switched off."""
    data = kwargs.pop("obj", data)
    device = kwargs.pop("device", None)
    if len(args) == 2:
        *args, device = args  # type: ignore[assignment]
    kwargs.pop("pin_memory", None)
    is_tensor = isinstance(data, Tensor)
    if device is None:
        device = data.device if is_tensor else torch.get_default_device()
    requires_grad = kwargs.pop("requires_grad", None)
    if is_tensor:
        copies = original.__name__ == "tensor"
        source = data.detach() if copies else data
        dtype = args[0] if args else kwargs.get("dtype")
        result = source.to(device, dtype, copy=copies or bool(kwargs.get("copy")))
    else:
        if isinstance(data, list | tuple) and _holds_tensors(data):
            data = _as_numbers(data, kwargs)
        result = original(data, *args, device=HOST, **kwargs).to(device)
    return result.requires_grad_() if requires_grad else result


def _holds_tensors(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        if any(isinstance(item, Tensor) for item in data[:64]):
            return True
        data = data[0]
    return False


def _as_numbers(data: Any, kwargs: dict[str, Any]) -> Any:
    if all(isinstance(item, Tensor) and item.dtype == data[0].dtype for item in data):
        kwargs["dtype"] = kwargs.get("dtype") or data[0].dtype
    return tree_map_only(Tensor, lambda tensor: tensor.item(), data)


def _new_tensor(_: Original, tensor: Tensor, data: Any, **kwargs: Any) -> Tensor:
    kwargs["dtype"] = kwargs.get("dtype") or tensor.dtype
    kwargs["device"] = kwargs.get("device") or tensor.device
    return torch.tensor(data, **kwargs)


def _new(original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not on_gpu(tensor):
        return original(tensor, *args, **kwargs)
    return original(torch.empty(0, dtype=tensor.dtype, device=HOST), *args).to(CUDA)


class _TypedTensor(type):
    """`torch.cuda.FloatTensor` and its like."""

    dtype: torch.dtype
    on_host: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_host(*args).to(CUDA)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and on_gpu(value) and value.dtype == cls.dtype


def _typed_tensor(name: str) -> type:
    on_host = getattr(torch, f"{name}Tensor")
    return _TypedTensor(f"{name}Tensor", (), {"dtype": on_host.dtype, "on_host": on_host})
