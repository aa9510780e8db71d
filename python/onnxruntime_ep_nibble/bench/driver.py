"""The CUDA driver's own account of the first GPU's memory."""

from __future__ import annotations

import ctypes


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"the CUDA driver's {name} returned {status}")

    def _free_and_total(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def free_bytes(self) -> int:
        return self._free_and_total()[0]

    def used_bytes(self) -> int:
        free, total = self._free_and_total()
        return total - free


def device_bytes() -> int | None:
    """What all processes hold, or None without a driver."""
    try:
        return Driver().used_bytes()
    except OSError:
        return None
