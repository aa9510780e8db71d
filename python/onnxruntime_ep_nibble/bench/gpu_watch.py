"""The NVIDIA driver's own count of a child's GPU memory, which is what nvidia-smi shows for a process."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import pynvml

# Seconds between samples. The slow pace leaves the cores to whatever is being timed.
_FAST, _SLOW = 0.005, 1.0


def _processes() -> dict[tuple[int, int], int]:
    """Bytes, by GPU and process. There are none without a driver, or where it does not count them."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    try:
        return {
            (index, process.pid): process.usedGpuMemory
            for index in range(pynvml.nvmlDeviceGetCount())
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index))
            if process.usedGpuMemory is not None
        }
    except pynvml.NVMLError_NotSupported:
        return {}


class GpuWatch:
    """Counts every process that comes to a GPU while it watches: in a container, the driver has other ids for them."""

    def __init__(self) -> None:
        self._earlier = _processes().keys()
        self._most, self._pace = 0, _FAST
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._sampler.join()

    @property
    def peak(self) -> int | None:
        return self._most or None

    def sample(self) -> int | None:
        held = sum(size for process, size in _processes().items() if process not in self._earlier)
        with self._lock:
            self._most = max(self._most, held)
        return held or None

    @contextmanager
    def slowed(self) -> Iterator[None]:
        self._pace = _SLOW
        try:
            yield
        finally:
            self._pace = _FAST

    def _keep_sampling(self) -> None:
        while not self._stop.wait(self._pace):
            self.sample()
