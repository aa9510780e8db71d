"""Reads a graph without its external weights, and checks that those are all there."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from .errors import ModelError


def read_graph(path: Path) -> onnx.ModelProto:
    """ONNX Runtime would refuse the same files, but without naming them."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX model, or is cut short") from None
    if not model.graph.node:
        raise ModelError(f"{path} is not an ONNX model, or has no nodes")
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            file, end = (
                path.parent / place.get("location", ""),
                int(place.get("offset", 0)) + int(place.get("length", 0)),
            )
            if not file.is_file():
                raise ModelError(f"{file} is missing")
            if file.stat().st_size < end:
                raise ModelError(
                    f"{file} is cut short: it has {file.stat().st_size} bytes, and {tensor.name} ends at {end}"
                )
    return model
