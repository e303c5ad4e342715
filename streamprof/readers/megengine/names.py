"""What MegEngine's names say."""

import re
from functools import lru_cache

SVG_NAMESPACE = "https://megengine.org.cn"

_COUNTER = re.compile(r"\[\d+\]")
_TENSOR = re.compile(r"(.*):\d+", re.DOTALL)
_DOTTED = re.compile(r"[\w.]+")
_DEVICE = re.compile(r"[a-z]+\d*")


def tensor_origin(name: str, has_operator: bool) -> tuple[str, str | None]:
    """The scope and the operator in a name such as `step0[2].forward.conv1.Convolution:0`."""
    match = _TENSOR.fullmatch(name)
    if match is None:
        return "", None
    *scopes, last = _COUNTER.sub("", match[1]).split(".")
    if has_operator:
        return "/".join(scopes), last
    return "/".join(scopes if last == "Put" else [*scopes, last]), None


def operator_scope(name: str) -> str:
    """The scope in a graph node's name. One that MegEngine made up, `add(a,b)[7]`, has none."""
    return "/".join(name.split(".")[:-1]) if _DOTTED.fullmatch(name) else ""


@lru_cache(maxsize=256)
def device_name(comp_node: str) -> str:
    """`CompNode("gpu0:1" from "xpux:1")` is `gpu0`: a device's streams share its memory."""
    match = _DEVICE.match(comp_node.removeprefix('CompNode("'))
    return match[0] if match else comp_node
