"""Reads a graph without its external weights, and checks that those are the graph's own, and whole."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from xxhash import xxh3_128_hexdigest

from .checksum import checksum
from .errors import ModelError
from .files import require_inside
from .folder import WEIGHTS_FILE

PRODUCER = "nibble"
# In a graph's metadata. A tool that writes the weights anew keeps the metadata, and shows by their new places.
_CHECKSUM_KEY, _PLACES_KEY = "nibble.weights_checksum", "nibble.weights_places"


def read_graph(path: Path) -> onnx.ModelProto:
    model = read_unchecked_graph(path)
    require_own_weights(model, path)
    return model


def read_unchecked_graph(path: Path) -> onnx.ModelProto:
    """ONNX Runtime would refuse some of the same files, but without naming them."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX model, or is cut short") from None
    if not model.graph.node:
        raise ModelError(f"{path} is not an ONNX model, or has no nodes")
    sizes: dict[str, int] = {}
    for tensor in _external_tensors(model):
        location, end = _place(tensor)
        if location not in sizes:
            if not (file := path.parent / require_inside(location, path)).is_file():
                raise ModelError(f"{file} is missing")
            sizes[location] = file.stat().st_size
        if (size := sizes[location]) < end:
            raise ModelError(
                f"{path.parent / location} is cut short: it has {size} bytes, and {tensor.name} ends at {end}"
            )
    return model


def require_own_weights(model: onnx.ModelProto, path: Path) -> None:
    """This reads all of them. `model` is as it was read from `path`."""
    if not _has_own_weights(model, path.with_name(WEIGHTS_FILE)):
        advice = "copy the whole folder again, or export it again"
        raise ModelError(
            f"{path.with_name(WEIGHTS_FILE)} is damaged, or from another export than {path.name}: {advice}"
        )


def seal(model: onnx.ModelProto, weights_checksum: str) -> None:
    """Ties a graph to its weights file."""
    onnx.helper.set_model_props(model, {_CHECKSUM_KEY: weights_checksum, _PLACES_KEY: _digest_places(model)})


def _has_own_weights(model: onnx.ModelProto, file: Path) -> bool:
    ends = [end for location, end in map(_place, _external_tensors(model)) if location == file.name]
    if not ends:
        return True
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.get(_PLACES_KEY) == _digest_places(model):
        return checksum(file) == metadata.get(_CHECKSUM_KEY)
    # Without a checksum there is still the size: an export's file ends with its last tensor.
    return model.producer_name != PRODUCER or file.stat().st_size == max(ends)


def _digest_places(model: onnx.ModelProto) -> str:
    places = sorted(map(_place, _external_tensors(model)))
    return xxh3_128_hexdigest("".join(f"{location} {end}\n" for location, end in places).encode())


def follow_links(model: onnx.ModelProto, path: Path) -> Path:
    """The folder that holds the external weights of `model`, which was read from `path`.

    In Hugging Face's cache a model's files are links into other folders, which ONNX Runtime will not follow. If the
    graph is such a link, its tensors are pointed at the real files.
    """
    locations = [
        entry for tensor in _external_tensors(model) for entry in tensor.external_data if entry.key == "location"
    ]
    if not path.is_symlink() or not locations:
        return path.parent.resolve()
    files = {name: (path.parent / name).resolve() for name in {entry.value for entry in locations}}
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in locations:
        entry.value = str(files[entry.value].relative_to(folder))
    return folder


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """`graph`, and those inside its nodes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in all_graphs(model.graph):
        attributes = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
        yield from (tensor for tensor in (*graph.initializer, *attributes) if tensor.external_data)


def _place(tensor: onnx.TensorProto) -> tuple[str, int]:
    """The file, and where in it the tensor ends."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    return place.get("location", ""), int(place.get("offset", 0)) + int(place.get("length", 0))
