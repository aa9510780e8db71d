"""A folder's graph as a runner needs it, with what it takes to open a session of it."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from onnx import ModelProto
from onnxruntime import SessionOptions

from nibble_models.errors import ModelError
from nibble_models.external import follow_links
from nibble_models.folder import Folder

from .. import _choose
from .graph import adapt
from .independence import UnpackableError
from .packing import Packing, pack
from .probing import require_support
from .unpaging import is_paged

_Result = TypeVar("_Result")


@dataclass
class Adapted:
    model: ModelProto
    folder: Folder
    weights: Path  # Their folder.
    device: str
    options: dict[str, str]
    log_level: int | None
    packing: Packing | None = None  # None is for the plain runner.
    rest: tuple[str, dict[str, str]] | None = None  # A second device, for the nodes that the first leaves.

    def settings(self, threads: int | None) -> SessionOptions:
        return session_settings(self.weights, threads, self.log_level)


def session_settings(weights: Path, threads: int | None, log_level: int | None) -> SessionOptions:
    settings = SessionOptions()
    settings.intra_op_num_threads = threads or 0
    if log_level is not None:
        settings.log_severity_level = log_level
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    return settings


def with_either(
    as_read: ModelProto,
    folder: Folder,
    device: str,
    options: Mapping[str, str],
    log_level: int | None,
    use: Callable[[Adapted], _Result],
) -> tuple[_Result, str | None]:
    """Uses the packed graph. If the graph or the options rule that out, it uses the plain one, and says why."""

    def copy() -> Adapted:
        model = deepcopy(as_read)
        return Adapted(model, folder, follow_links(model, folder.graph), device, dict(options), log_level)

    try:
        if options.get("operators") == "quantized":
            raise UnpackableError("the option operators=quantized leaves attention to ONNX Runtime")
        return use(_packed(copy())), None
    except UnpackableError as error:
        reason = str(error)
    if is_paged(as_read.graph):
        raise ModelError(f"cannot run the paged export {folder.path}: {reason}")
    plain = copy()
    adapt(plain.model.graph, folder)
    return use(plain), reason


def _packed(graph: Adapted) -> Adapted:
    graph.packing = pack(graph.model, graph.folder)
    # A request's tokens and lengths are checked before it starts.
    graph.options = options = {"integers": "device"} | graph.options
    # An Intel GPU runs the quantized layers, and leaves the others to Nibble's CPU provider.
    if _choose(graph.device)[0].startswith("xpu"):
        graph.rest = "cpu", {key: value for key, value in options.items() if key != "variant"}
    device, options = graph.rest or (graph.device, options)
    # Too small a cap would otherwise count as a node that is declined.
    unplaced = {key: value for key, value in options.items() if key not in ("gpu_memory", "gpu_reserve")}
    require_support(graph.model, device, unplaced, graph.settings(1))
    return graph
