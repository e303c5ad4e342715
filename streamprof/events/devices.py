"""What a device's name says."""

from collections.abc import Mapping


def is_accelerator(device: str) -> bool:
    """Any device but the host, whatever its framework calls it: `cpu:0`, `mklcpu`, `gpu_host`."""
    return not any(word in device.lower() for word in ("cpu", "host"))


def main_device(peaks: Mapping[str, int]) -> str | None:
    """The accelerator with the highest peak; the host only where no accelerator held anything."""
    return max(peaks, key=lambda n: (peaks[n] > 0 and is_accelerator(n), peaks[n]), default=None)


def is_device(name: str, wanted: str) -> bool:
    """`cuda` stands for any of `cuda:0`, `cuda:1` and so on."""
    return wanted in (name, name.partition(":")[0])
