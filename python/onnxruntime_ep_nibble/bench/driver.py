"""The CUDA driver's own account of the first GPU's memory, and how fast it uploads."""

from __future__ import annotations

import ctypes

from .timing import RUNS, wall_microseconds

_UPLOAD_BYTES = 256 << 20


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


def upload_bytes_per_second() -> float | None:
    """From pinned memory, or None without a driver. Call it in a child, since it frees nothing."""
    try:
        driver = Driver()
    except OSError:
        return None
    host, device, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(_UPLOAD_BYTES)
    driver.call("cuMemAllocHost_v2", ctypes.byref(host), size)
    driver.call("cuMemAlloc_v2", ctypes.byref(device), size)
    ctypes.memset(host, 1, _UPLOAD_BYTES)
    times = (wall_microseconds(lambda: driver.call("cuMemcpyHtoD_v2", device, host, size)) for _ in range(RUNS))
    return _UPLOAD_BYTES / min(times) * 1e6
