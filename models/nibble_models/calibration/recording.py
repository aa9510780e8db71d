"""Runs an export on texts, and keeps some of the values inside it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

from ..errors import RangeError
from ..external import read_unchecked_graph
from ..folder import LAST_LOGITS_GRAPH_FILE
from ..quantized import Floats

OpenSession = Callable[[bytes, ort.SessionOptions], ort.InferenceSession]
Tokens = NDArray[np.int64]  # [sequences, positions]
State = list[ort.OrtValue]
_STORED = np.dtype(ml_dtypes.bfloat16)


def plain_session(model: bytes, settings: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


class Recording:
    """Up to `capacity` tokens' values of each name, in a file, since they may outgrow the memory."""

    def __init__(self, widths: Mapping[str, int], capacity: int, file: BinaryIO) -> None:
        size = capacity * sum(widths.values())
        os.posix_fallocate(file.fileno(), 0, size * _STORED.itemsize)  # Else a full disk would be a crash.
        whole = np.asarray(np.memmap(file, _STORED, "r+", shape=size))
        parts = np.split(whole, capacity * np.cumsum(list(widths.values()))[:-1])
        self._values = {name: part.reshape(capacity, -1) for name, part in zip(widths, parts, strict=True)}
        self._count = 0

    def add(self, arrays: Sequence[Floats]) -> None:
        for (name, kept), array in zip(self._values.items(), arrays, strict=True):
            rows = _finite(name, array).reshape(-1, kept.shape[1])
            kept[self._count : self._count + len(rows)] = rows
        self._count += len(rows)

    def samples(self) -> dict[str, NDArray[Any]]:
        return {name: kept[: self._count] for name, kept in self._values.items()}


class Recorder:
    def __init__(self, folder: Path, open_session: OpenSession, recording: Recording) -> None:
        model = read_unchecked_graph(folder / LAST_LOGITS_GRAPH_FILE)
        self._recording, self._pasts = recording, [x for x in model.graph.input if x.name.startswith("past")]
        self._outputs = [x.name for x in model.graph.output if x.name.startswith("present")]
        for name in ("logits", *recording.samples()):
            self._outputs.append(copy := f"{name}/recorded")
            model.graph.node.append(helper.make_node("Cast", [name], [copy], copy, to=TensorProto.FLOAT))
            model.graph.output.append(helper.make_tensor_value_info(copy, TensorProto.FLOAT, None))
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        self._session = open_session(model.SerializeToString(), settings)

    def read(self, tokens: Tokens, state: State | None = None, earlier: int = 0) -> tuple[Floats, State]:
        """Each sequence's next logits, and the state. `state` is from after the `earlier` tokens."""
        arrays = {"input_ids": tokens, "attention_mask": np.ones((len(tokens), earlier + tokens.shape[1]), np.int64)}
        feeds = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
        state = state or [_empty(past, len(tokens)) for past in self._pasts]
        feeds |= {past.name: value for past, value in zip(self._pasts, state, strict=True)}
        results = self._session.run_with_ort_values(self._outputs, feeds)
        logits, *values = (result.numpy() for result in results[len(state) :])
        self._recording.add(values)
        return _finite("logits", logits)[:, -1].copy(), results[: len(state)]


def _empty(past: ValueInfoProto, sequences: int) -> ort.OrtValue:
    declared = past.type.tensor_type
    shape = sequences, *(dim.dim_value for dim in declared.shape.dim[1:])
    zeros = np.zeros(shape, f"u{helper.tensor_dtype_to_np_dtype(declared.elem_type).itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, declared.elem_type)


def _finite(name: str, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise RangeError(f"{name} overflows during calibration")
    return values
