"""Opens a model for a command, and says where it runs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import onnxruntime

from nibble_models.external import follow_links, read_graph
from nibble_models.folder import Folder
from nibble_models.generate import Decoder
from nibble_models.hub import find_export
from nibble_models.placement import describe_counts, describe_nodes, nodes_elsewhere

from .. import _choose, _open
from .._log import FATAL, WARNING, captured_log
from .shared import report


@dataclass(frozen=True)
class Setup:
    device: str
    threads: int | None
    options: dict[str, str]

    def for_generation(self) -> "Setup":
        """On a CPU, activations are rounded to int8 unless the options say otherwise."""
        name, _ = _choose(self.device)
        defaults = {"accuracy_level": "4"} if name.startswith("cpu") else {}
        return replace(self, options=defaults | self.options)


def find_folder(model: str, device: str) -> Folder:
    onnxruntime.set_default_logger_severity(FATAL)  # Errors arrive as exceptions.
    _choose(device)  # Before any download.
    return Folder.open(find_export(model))


def open_decoder(folder: Folder, graph: Path, setup: Setup) -> Decoder:
    quiet = onnxruntime.RunOptions()
    # The default. Without the entry, ONNX Runtime's Python layer raises and catches an exception in every step.
    quiet.add_run_config_entry("gpu_graph_id", "0")
    quiet.log_severity_level = FATAL
    return Decoder(_open_graph(graph, setup), folder, quiet)


def _open_graph(graph: Path, setup: Setup) -> onnxruntime.InferenceSession:
    settings, model = onnxruntime.SessionOptions(), read_graph(graph)
    settings.log_severity_level = WARNING
    settings.intra_op_num_threads = setup.threads or 0
    source: Path | bytes = graph
    if graph.is_symlink():
        folder = follow_links(model, graph)
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        source = model.SerializeToString()
    del model
    with captured_log() as log:
        loaded = _open(source, setup.device, setup.options, settings)
    for warning in re.findall(r"\[W:.*?\] (Nibble.*?)(?:\x1b\[m)?$", log.text, re.MULTILINE):
        report(f"Warning: {warning}")
    _, chosen = _choose(setup.device)
    report(f"Device: {chosen.ep_metadata['name']} ({chosen.ep_name})")
    report(f"Nodes on Nibble: {describe_nodes(loaded) or 'none'}")
    report(f"Nodes on ONNX Runtime's CPU provider: {describe_counts(nodes_elsewhere(loaded))}\n")
    return loaded
