"""What all the CPU's cores reach together. A rate is the best of its runs, since it stands for a ceiling."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import helper, numpy_helper

from .._runtime import Target, usable_threads
from ..nodes.graph import Graph
from ..nodes.reference import Array
from .figures import Row
from .timing import RUNS, wall_microseconds
from .workloads import COLD_BYTES

SIDE = 768
# Products in a run: enough that handing them to threads takes no time beside them.
REPEATS = 4


def _together(work: Callable[[int], object], cores: int, runs: int = RUNS) -> float:
    with ThreadPoolExecutor(cores) as pool:
        return min(wall_microseconds(lambda: list(pool.map(work, range(cores)))) for _ in range(runs))


def _tera_operations(op: str, x: Array, weights: Array, result: type[np.generic], cores: int) -> float:
    """Of ONNX Runtime's plain matrix product, on operands that stay in the cache."""
    graph = Graph()
    graph.input("x", x)
    graph.output("y", np.dtype(result))
    graph.proto.initializer.append(numpy_helper.from_array(weights, "weights"))
    graph.proto.node.append(helper.make_node(op, ["x", "weights"], ["y"]))
    session = Target("cpu", "ort").session(graph.model(), threads=1)

    def multiply(_core: int) -> None:
        for _ in range(REPEATS):
            session.run(None, {"x": x})

    return cores * REPEATS * 2 * SIDE**3 / _together(multiply, cores) / 1e6


def read_bytes_per_second(size: int, cores: int, runs: int = RUNS) -> float:
    shares = np.array_split(np.ones(size, np.uint8), cores)
    return size / _together(lambda core: shares[core].max(), cores, runs) * 1e6


def rates() -> Row:
    cores, square = usable_threads(), np.ones((SIDE, SIDE), np.float32)
    return {
        "memory_tb_s": read_bytes_per_second(COLD_BYTES, cores) / 1e12,
        "float_tflops": _tera_operations("MatMul", square, square, np.float32, cores),
        "int8_tops": _tera_operations(
            "MatMulInteger", square.astype(np.uint8), square.astype(np.int8), np.int32, cores
        ),
    }
