"""Opens a model for a command, and says where it runs."""

from collections.abc import Mapping, Sequence
from functools import partial

import onnxruntime

from nibble_models.folder import Folder
from nibble_models.recipes import DEFAULT_CHOICE, Choice

from .._log import FATAL, WARNING
from ..engine import loading
from ..engine.budget import for_reading
from ..engine.model import Model
from ..engine.planning import Wishes
from ..engine.runner import SessionRunner
from .placement import reporting_placement


def find_folder(model: str, device: str, choice: Choice = DEFAULT_CHOICE) -> Folder:
    onnxruntime.set_default_logger_severity(FATAL)  # Errors arrive as exceptions.
    return loading.find_folder(model, device, choice)


def open_model(folder: Folder, device: str, threads: int | None, options: Mapping[str, str], wishes: Wishes) -> Model:
    with reporting_placement(device) as describe:
        return loading.open_model(folder, device, threads, options, wishes, WARNING, describe)


def open_side_by_side(
    folders: Sequence[Folder], device: str, threads: int | None, options: Mapping[str, str], window: int, tokens: int
) -> list[SessionRunner]:
    """Each is to read sequences of `window`, so many `tokens` at a time. On a GPU each leaves room for the others."""
    others, runners = 0, []
    for folder in folders[1:] if loading.is_cuda(device) else []:
        later = loading.foresee(folder, device, options, partial(for_reading, window, tokens, 0)).placement
        others += later.needed_bytes - later.overhead_bytes
    for folder in folders:
        with reporting_placement(device) as describe:
            planner = partial(for_reading, window, tokens, others)
            runners.append(runner := loading.open_runner(folder, device, threads, options, WARNING, planner))
            describe(runner)
        # It takes its reserve only as it runs.
        others = runner.agreement.budget.reserve - others if runner.agreement else 0
    return runners
