"""Opens a model for a command, and says where it runs."""

from collections.abc import Mapping

import onnxruntime

from nibble_models.folder import Folder
from nibble_models.recipes import DEFAULT_CHOICE, Choice

from .._log import FATAL, WARNING
from ..engine import loading
from ..engine.model import Model
from .placement import reporting_placement


def find_folder(model: str, device: str, choice: Choice = DEFAULT_CHOICE) -> Folder:
    onnxruntime.set_default_logger_severity(FATAL)  # Errors arrive as exceptions.
    return loading.find_folder(model, device, choice)


def open_model(folder: Folder, device: str, threads: int | None, options: Mapping[str, str]) -> Model:
    with reporting_placement(device) as describe:
        return loading.open_model(folder, device, threads, options, WARNING, describe)
