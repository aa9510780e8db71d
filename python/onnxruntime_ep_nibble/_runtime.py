"""Opens sessions on each back end and entry point, and holds their tensors in that back end's memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_nibble as nibble

from ._log import WARNING
from .nodes.graph import onnx_type
from .nodes.reference import Array

ORT_CUDA = "CUDAExecutionProvider"
ANY_VENDOR, INTEL = -1, 0x8086


class UnavailableError(Exception):
    """This machine lacks what a target needs."""


def ort_release() -> tuple[int, ...]:
    """For example (1, 32)."""
    return tuple(map(int, ort.__version__.split(".")[:2]))


def usable_threads() -> int:
    """As many as the process's affinity and CPU quota allow."""
    return min(len(os.sched_getaffinity(0)), int(nibble._devices()["cpu:0"].ep_metadata["host_threads"]))


@functools.cache
def _load_cuda_wheels() -> None:
    """Loads the libraries that ORT's CUDA provider links to from NVIDIA's wheels, which are on no search path."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or []:
        for name in ("cudart", "nvrtc", "cublasLt", "cublas", "cufft", "curand", "cudnn"):
            for path in Path(root).glob(f"*/lib/lib{name}.so.*"):
                with contextlib.suppress(OSError):  # ORT reports any that it then misses
                    ctypes.CDLL(str(path))


@dataclass(frozen=True)
class Target:
    backend: str  # cpu, cuda or xpu
    route: str  # ep, custom_op, or ort: ORT's own kernels

    def __str__(self) -> str:
        return f"{self.backend}-{self.route}"

    @property
    def kind(self) -> str:
        """The plugin's name for the device."""
        return self.backend

    @property
    def on_gpu(self) -> bool:
        return self.backend != "cpu"

    @property
    def memory(self) -> tuple[str, int, int]:
        """ORT's type, number and vendor of the device that holds tensors. The custom ops copy to an Intel GPU."""
        if self.kind == "cuda":
            return "cuda", 0, ANY_VENDOR  # without onnxruntime-gpu, this means the plugin's allocator
        return ("gpu", 0, INTEL) if (self.kind, self.route) == ("xpu", "ep") else ("cpu", 0, ANY_VENDOR)

    def device(self) -> ort.OrtEpDevice:
        if device := nibble._devices().get(f"{self.kind}:0"):
            return device
        if self.backend in ("cuda", "xpu"):
            name = self.kind.upper()
            raise UnavailableError(f"the plugin finds no {name} device: no GPU, no driver, or {name} was not built")
        raise RuntimeError(f"the plugin does not offer {nibble._PROVIDERS[self.kind]}")

    def require(self) -> None:
        has_ort_cuda = ORT_CUDA in ort.get_available_providers()
        if self.kind == "cuda" and has_ort_cuda:
            _load_cuda_wheels()
        if self.route != "ort":
            self.device()
        if self.kind == "cuda" and self.route != "ep" and not has_ort_cuda:
            raise UnavailableError("ORT's CUDA provider needs onnxruntime-gpu")

    def session(
        self,
        model: bytes | Path,
        options: Mapping[str, str] | None = None,
        *,
        config: Mapping[str, str] | None = None,
        log_level: int = WARNING,
        threads: int = 3,
        fallback: bool = False,
        cuda_graphs: bool = False,
        optimization: ort.GraphOptimizationLevel = ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    ) -> ort.InferenceSession:
        """`options` are the plugin's, `config` ORT's. Without `fallback`, ORT's CPU provider may take no node."""
        self.require()
        settings, entries, providers = ort.SessionOptions(), dict(config or {}), None
        settings.log_severity_level, settings.graph_optimization_level = log_level, optimization
        settings.intra_op_num_threads = 1 if self.on_gpu else threads
        if self.route == "ep":
            settings.add_provider_for_devices([self.device()], dict(options or {}))
        elif self.kind == "cuda":
            providers = [(ORT_CUDA, {"enable_cuda_graph": str(int(cuda_graphs))})]
        else:
            providers = [("CPUExecutionProvider", {})]
        if not fallback and (self.kind == "cuda" or self.route == "ep"):
            entries["session.disable_cpu_ep_fallback"] = "1"
        if self.route == "custom_op":
            device = {"device": "xpu"} if self.kind == "xpu" else {}
            entries |= {f"nibble.{key}": value for key, value in (device | dict(options or {})).items()}
        for key, value in entries.items():
            settings.add_session_config_entry(key, value)
        if self.route == "custom_op":
            settings.register_custom_ops_library(nibble.get_library_path())
        return ort.InferenceSession(model, settings, providers, enable_fallback=False)


class Buffer:
    """A tensor in a target's memory, between two guards. Guards, and a tensor given no values, read as NaN."""

    GUARD = 256
    POISON = 0xFF

    def __init__(
        self, target: Target, dtype: np.dtype[Any], shape: tuple[int, ...], values: Array | None = None, skew: int = 0
    ) -> None:
        """`skew` moves the tensor that many elements off its alignment."""
        self._dtype, self._shape, self._where = dtype, shape, target.memory
        start = self.GUARD + skew * dtype.itemsize
        self._span = slice(start, start + math.prod(shape) * dtype.itemsize)
        self._memory = ort.OrtValue.ortvalue_from_numpy(self._image(values), *self._where)

    def _image(self, values: Array | None) -> Array:
        # Bytes, because ORT's Python layer does not convert bfloat16.
        image = np.full(self._span.stop + self.GUARD, self.POISON, np.uint8)
        if values is not None:
            image[self._span] = values.reshape(-1).view(np.uint8)
        return image

    def write(self, values: Array | None) -> None:
        self._memory.update_inplace(self._image(values))

    @classmethod
    def holding(cls, target: Target, values: Array, skew: int = 0) -> Buffer:
        return cls(target, values.dtype, values.shape, np.ascontiguousarray(values), skew)

    def bind(self, binding: ort.IOBinding, method: str, name: str) -> None:
        tensor = onnx_type(self._dtype), self._shape, self._memory.data_ptr() + self._span.start
        if self._where[2] == ANY_VENDOR:
            getattr(binding, method)(name, *self._where[:2], *tensor)
        else:  # The public methods take an address only for the vendors that ORT has a name for.
            getattr(binding._iobinding, method)(name, ort.OrtDevice.make(*self._where)._get_c_device(), *tensor)

    def read(self) -> Array:
        host: Array = self._memory.numpy()
        if (host[: self._span.start] != self.POISON).any() or (host[self._span.stop :] != self.POISON).any():
            raise AssertionError("a kernel wrote outside its output")
        return host[self._span].view(self._dtype).reshape(self._shape).copy()  # on the CPU, `host` dies with `self`


def bind(session: ort.InferenceSession, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> ort.IOBinding:
    """The buffers must outlive the binding."""
    binding = session.io_binding()
    for name, buffer in inputs.items():
        buffer.bind(binding, "bind_input", name)
    for name, buffer in outputs.items():
        buffer.bind(binding, "bind_output", name)
    return binding
