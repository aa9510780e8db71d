"""Times a whole model on the CPU, with Nibble and with ONNX Runtime's own kernels, at the same accuracy level.

Both run the graph as it was exported, since ONNX Runtime has no kernels for the packed one.
Each peer has a process of its own, which gives its peak memory. The two take turns, so that both meet the same noise.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import helper, load_from_string

from nibble_models.folder import Folder

from .._log import FATAL
from .._runtime import Target, usable_threads
from ..engine.graph import adapt
from ..engine.plain import PlainRunner
from ..engine.step import NONE, Part
from ..inspection.model import Model
from .process import MIB, children, peak_bytes
from .sessions import ort_has_qmoe_levels
from .table import markdown
from .timing import wall_microseconds

LEVELS = (0, 4)
ROUTES = {"Nibble": "ep", "ORT": "ort"}


@dataclass(frozen=True)
class Settings:
    prompt_tokens: int
    new_tokens: int
    turns: int
    variant: str | None


@dataclass(frozen=True)
class Turn:
    prefill: float  # tokens per second
    decode: float
    peak_bytes: int
    cache_tokens: int


def _at_level(model: Model, level: int) -> bytes:
    """The graph, with that level on every node that has the attribute."""
    for node in model.nodes.values():
        if node.op_type in ("MatMulNBits", "QMoE"):
            others = [attribute for attribute in node.attribute if attribute.name != "accuracy_level"]
            del node.attribute[:]
            node.attribute.extend([*others, helper.make_attribute("accuracy_level", level)])
    return bytes(model.proto.SerializeToString())


@cache
def _runner(graph: bytes, path: Path, weights: Path, route: str, variant: str | None) -> PlainRunner:
    ort.set_default_logger_severity(FATAL)
    model, folder = load_from_string(graph), Folder.open(path)
    adapt(model.graph, folder)
    session = Target("cpu", route).session(
        model.SerializeToString(),
        {"variant": variant} if variant else {},
        config={"session.model_external_initializers_file_folder_path": str(weights)},
        log_level=FATAL,
        threads=usable_threads(),
        fallback=True,
    )
    runner = PlainRunner(session, folder)
    runner.allocate(tokens=1, sequences=1, rows=1, spare_rows=0)
    return runner


def _take_turn(graph: bytes, path: Path, weights: Path, route: str, settings: Settings) -> Turn:
    """In the child. Both peers read the same tokens, whatever they would have answered."""
    runner = _runner(graph, path, weights, route, settings.variant)
    folder, length = runner.folder, settings.prompt_tokens + settings.new_tokens
    if length > folder.context_length:
        raise ValueError(f"{length} tokens do not fit the model's context of {folder.context_length}")
    tokens = np.random.default_rng(0).integers(1, folder.vocab_size, length).tolist()

    def microseconds(start: int, end: int) -> float:
        runner.prepare([Part(tokens[start:end], start, 1, (), 0 if start else NONE, 0)])
        return wall_microseconds(runner.run)

    prefill = microseconds(0, settings.prompt_tokens)
    steps = [microseconds(position, position + 1) for position in range(settings.prompt_tokens, length)]
    return Turn(settings.prompt_tokens / prefill * 1e6, 1e6 / statistics.median(steps), peak_bytes(), length)


def _lines(model: Model, level: int, turns: Sequence[Sequence[Turn]]) -> Iterator[list[str]]:
    """`turns` holds those of each peer."""
    for phase in ("decode", "prefill"):
        ours, theirs = (statistics.median(getattr(turn, phase) for turn in taken) for taken in turns)
        yield [f"{phase.capitalize()}, tokens/s", str(level), f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]
    peaks = [taken[-1].peak_bytes for taken in turns]
    cache_bytes = turns[0][-1].cache_tokens * (model.cache_bytes_per_token() or 0)
    yield ["Peak memory, MiB", str(level), *(f"{peak / MIB:.0f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]
    ratios = (f"{(peak - cache_bytes) / model.weight_bytes():.2f}" for peak in peaks)
    yield ["Less the KV cache, over the weights", str(level), *ratios, ""]


def compare(name: str, settings: Settings) -> str:
    """A Markdown table."""
    model = Model(name)
    if model.folder is None:
        raise ValueError(f"{name} is a file: generation needs an exported folder")
    if not ort_has_qmoe_levels() and any(node.op_type == "QMoE" for node in model.nodes.values()):
        raise RuntimeError(f"QMoE has accuracy levels from ONNX Runtime 1.32 on, and this is {ort.__version__}")
    body: list[list[str]] = []
    for level in LEVELS:
        take_turn = partial(_take_turn, _at_level(model, level), model.folder.path, model.weights_folder)
        with children(1) as ours, children(1) as theirs:
            peers = list(zip((ours, theirs), ROUTES.values(), strict=True))
            rounds = [
                [child.submit(take_turn, route, settings).result() for child, route in peers]
                for _ in range(1 + settings.turns)  # the first warms up
            ]
        body += _lines(model, level, list(zip(*rounds[1:], strict=True)))
    return markdown([f"Weights of {model.weight_bytes() / MIB:.0f} MiB", "Level", *ROUTES, "Ratio"], body)
