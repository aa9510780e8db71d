"""Opens a model for a command, and says where it runs."""

from pathlib import Path

import onnxruntime

from nibble_models.external import read_graph
from nibble_models.folder import Folder
from nibble_models.hub import find_export
from nibble_models.placement import describe_counts, describe_nodes, nodes_elsewhere

from .. import _choose, session
from .shared import report


def find_folder(model: str, device: str) -> Folder:
    # Fatal messages only: errors arrive as exceptions, and ONNX Runtime would warn on every run of the nodes that it
    # keeps, which `open_graph` reports.
    onnxruntime.set_default_logger_severity(4)
    _choose(device)  # Before any download.
    return Folder.open(find_export(model))


def open_graph(graph: Path, device: str, options: dict[str, str]) -> onnxruntime.InferenceSession:
    read_graph(graph)
    loaded, (_, chosen) = session(graph, device, **options), _choose(device)
    report(f"Device: {chosen.ep_metadata['name']} ({chosen.ep_name})")
    report(f"Nodes on Nibble: {describe_nodes(loaded) or 'none'}")
    report(f"Nodes on ONNX Runtime's CPU provider: {describe_counts(nodes_elsewhere(loaded))}\n")
    return loaded
