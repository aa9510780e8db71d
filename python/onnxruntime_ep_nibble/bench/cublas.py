"""Timing in PyTorch: a GPU's own rates, and cuBLAS on f16 weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from .._runtime import UnavailableError
from .figures import Row
from .timing import median_of
from .workloads import Workload

Launch = Callable[[], object]


def noise(*shape: int) -> torch.Tensor:
    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch finds no CUDA device")
    return torch.randn(*shape, dtype=torch.float16, device="cuda")


def replay_microseconds(launches: Sequence[Launch]) -> float:
    """The device's time for all of them, replayed as one CUDA graph."""

    def launch_all() -> None:
        for launch in launches:
            launch()

    def measure(_: int) -> float:
        before.record()
        graph.replay()
        after.record()
        torch.cuda.synchronize()
        return float(before.elapsed_time(after)) * 1e3

    launch_all()  # loads kernels and workspaces, which a capture may not do
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_all()
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    return median_of(measure)


def rates() -> Row:
    side = 8192
    source, floats = noise(8 * side, side), noise(2, side, side)
    target, integers = torch.empty_like(source), (floats * 40).clamp(-127, 127).to(torch.int8)

    def tera_per_second(count: int, launch: Launch) -> float:
        return count / replay_microseconds([launch]) / 1e6

    return {
        "device": torch.cuda.get_device_name(),
        "memory_tb_s": tera_per_second(2 * source.nbytes, partial(torch.neg, source, out=target)),
        "float_tflops": tera_per_second(2 * side**3, partial(torch.mm, floats[0], floats[1].T)),
        "int8_tops": tera_per_second(2 * side**3, partial(torch._int_mm, integers[0], integers[1].T)),
    }


def time_workload(workload: Workload) -> Iterator[Row]:
    torch.cuda.empty_cache()
    depth, channels = workload.widths
    weights = [noise(channels, depth) for _ in range(workload.layers)]
    for rows in workload.rows:
        x = noise(rows, depth)
        launches = [partial(torch.mm, x, weight.T) for weight in weights]
        yield workload.figure("cublas-fp16", rows, replay_microseconds(launches))
