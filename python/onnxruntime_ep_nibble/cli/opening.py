"""Opens a model for a command, and says where it runs."""

import re
from collections.abc import Mapping

import onnxruntime

from nibble_models.folder import Folder
from nibble_models.placement import describe_counts, describe_nodes, nodes_elsewhere
from nibble_models.recipes import DEFAULT_CHOICE, Choice

from .. import _choose
from .._log import FATAL, WARNING, captured_log
from ..engine import loading
from ..engine.model import Model
from .shared import report


def find_folder(model: str, device: str, choice: Choice = DEFAULT_CHOICE) -> Folder:
    onnxruntime.set_default_logger_severity(FATAL)  # Errors arrive as exceptions.
    return loading.find_folder(model, device, choice)


def open_model(folder: Folder, device: str, threads: int | None, options: Mapping[str, str]) -> Model:
    _, chosen = _choose(device)
    lines = [f"Device: {chosen.ep_metadata['name']} ({chosen.ep_name})"]

    def describe(session: onnxruntime.InferenceSession) -> None:
        lines.append(f"Nodes on Nibble: {describe_nodes(session) or 'none'}")
        lines.append(f"Nodes on ONNX Runtime's CPU provider: {describe_counts(nodes_elsewhere(session))}\n")

    with captured_log() as log:
        model = loading.open_model(folder, device, threads, options, WARNING, describe)
    for warning in re.findall(r"\[W:.*?\] (Nibble.*?)(?:\x1b\[m)?$", log.text, re.MULTILINE):
        report(f"Warning: {warning}")
    report("\n".join(lines))
    return model
