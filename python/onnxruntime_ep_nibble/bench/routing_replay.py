"""Times layers with random weights on a GPU, one step after another, on given router logits."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import helper

from .._runtime import Buffer, Target, bind
from ..nodes.graph import Graph
from ..nodes.layers import F16, Experts
from ..nodes.reference import Array

_GPU = Target("cuda", "ep")
_WARM_UP_STEPS = 3


class Layers:
    """Each has the same input, and its own columns of the logits."""

    def __init__(self, layer: Experts, count: int, folder: Path) -> None:
        self._layer, self._outputs = layer, [f"y{index}" for index in range(count)]
        graph, node = Graph(folder), layer.node(np.random.default_rng(0))
        graph.input("x", np.zeros((1, layer.hidden), F16))
        graph.input("logits", np.zeros((1, count * layer.experts), F16))
        parts = [f"logits{index}" for index in range(count)]
        graph.proto.node.append(helper.make_node("Split", ["logits"], parts, axis=1, num_outputs=count))
        for part, output in zip(parts, self._outputs, strict=True):
            graph.add(output, node, {"input": "x", "router_probs": part}, output)
            graph.output(output, F16)
        self._model = graph.model()

    def open(self, gpu_share: float, cache: bool) -> ort.InferenceSession:
        options = {"host_experts": 1 - gpu_share, "expert_cache": int(cache), "stream_tokens": 1000}
        return _GPU.session(self._model, {name: str(value) for name, value in options.items()})

    def replay(self, session: ort.InferenceSession, logits: Array) -> tuple[float, bytes]:
        """The mean microseconds of a layer, and the last step's outputs. `logits` are [step][token][layer][expert]."""
        steps = logits.astype(F16).reshape(*logits.shape[:2], -1)
        x = self._layer.feeds(np.random.default_rng(0), steps.shape[1])["input"]
        inputs = {"x": Buffer.holding(_GPU, x), "logits": Buffer.holding(_GPU, steps[0])}
        outputs = {name: Buffer(_GPU, F16, x.shape) for name in self._outputs}
        binding, seconds = bind(session, inputs, outputs), []
        for step in steps:
            inputs["logits"].write(step)
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            seconds.append(time.perf_counter() - start)
        found = b"".join(output.read().tobytes() for output in outputs.values())
        return float(np.mean(seconds[_WARM_UP_STEPS:])) * 1e6 / len(outputs), found
