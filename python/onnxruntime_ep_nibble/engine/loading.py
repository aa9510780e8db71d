"""Opens an exported folder."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
from onnx import ModelProto

from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.external import follow_links, read_unchecked_graph, require_own_weights
from nibble_models.folder import Folder
from nibble_models.hub import find_export
from nibble_models.recipes import DEFAULT_CHOICE, Choice
from nibble_models.sampling import require_integer

from .. import _choose, _open
from .core import Engine
from .graph import adapt
from .independence import UnpackableError
from .model import Model
from .packed import PackedRunner
from .packing import pack
from .plain import PlainRunner
from .planning import Wishes
from .probing import require_support
from .runner import SessionRunner
from .unpaging import is_paged

_MAX_THREADS = 1024
_REFUSAL = "runs only where"  # In the error about a node of our own domain that no provider has taken.
_log = logging.getLogger("onnxruntime_ep_nibble")


def find_folder(model: str, device: str, choice: Choice = DEFAULT_CHOICE) -> Folder:
    _choose(device)  # Before any download.
    return Folder.open(find_export(model, choice))


def fast_options(device: str, options: Mapping[str, str]) -> dict[str, str]:
    """On a CPU, activations are rounded to int8 unless the options say otherwise."""
    name, _ = _choose(device)
    return ({"accuracy_level": "4"} if name.startswith("cpu") else {}) | dict(options)


def open_runner(
    folder: Folder, device: str, threads: int | None, options: Mapping[str, str], log_level: int | None = None
) -> SessionRunner:
    """The packed one, unless the graph or the options rule it out."""
    if threads is not None:
        require_integer("threads", threads, 1, _MAX_THREADS)
    as_read = read_unchecked_graph(folder.graph)
    with ThreadPoolExecutor(1) as background:
        checked = background.submit(require_own_weights, as_read, folder.graph)
        try:
            return _Loader(as_read, folder, device, options, threads, log_level).either()
        finally:
            checked.result()  # Damage would also be the cause of any other error.


@dataclass
class _Loader:
    as_read: ModelProto
    folder: Folder
    device: str
    options: Mapping[str, str]
    threads: int | None
    log_level: int | None

    def either(self) -> SessionRunner:
        is_asked_for = self.options.get("operators") == "quantized"
        try:
            if is_asked_for:
                raise UnpackableError("the option operators=quantized leaves attention to ONNX Runtime")
            return self._packed()
        except UnpackableError as error:
            reason = str(error)
        if is_paged(self.as_read.graph):
            raise ModelError(f"cannot run the paged export {self.folder.path}: {reason}")
        runner = self._plain()
        _log.log(logging.INFO if is_asked_for else logging.WARNING, "Nibble runs sequences one by one: %s", reason)
        return runner

    def _packed(self) -> PackedRunner:
        model, weights = self._copy()
        packing = pack(model, self.folder)
        # A request's tokens and lengths are checked before it starts.
        options = {"integers": "device"} | dict(self.options)
        # An Intel GPU runs the quantized layers, and leaves the others to Nibble's CPU provider.
        is_intel = _choose(self.device)[0].startswith("xpu")
        rest = ("cpu", {key: value for key, value in options.items() if key != "variant"}) if is_intel else None
        require_support(model, *(rest or (self.device, options)), self._settings(weights, 1))
        serialized = model.SerializeToString()
        del model
        try:
            session = _open(serialized, self.device, options, self._settings(weights, self.threads), rest)
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            if _REFUSAL in str(error):  # For a reason that shows only among the node's neighbours.
                raise UnpackableError(str(error)) from None
            raise
        return PackedRunner(session, self.folder, packing)

    def _plain(self) -> PlainRunner:
        model, weights = self._copy()
        adapt(model.graph, self.folder)
        serialized = model.SerializeToString()
        del model
        session = _open(serialized, self.device, dict(self.options), self._settings(weights, self.threads))
        return PlainRunner(session, self.folder)

    def _copy(self) -> tuple[ModelProto, Path]:
        """The graph, and the folder of its weights."""
        model = deepcopy(self.as_read)
        return model, follow_links(model, self.folder.graph)

    def _settings(self, weights: Path, threads: int | None) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        if self.log_level is not None:
            settings.log_severity_level = self.log_level
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
        return settings


def open_engine(
    folder: Folder,
    device: str,
    threads: int | None,
    options: Mapping[str, str],
    wishes: Wishes,
    log_level: int | None = None,
) -> Engine:
    """It loads no tokenizer."""
    return Engine(open_runner(folder, device, threads, options, log_level), wishes, options.get("variant"))


def open_model(
    folder: Folder,
    device: str,
    threads: int | None,
    options: Mapping[str, str],
    log_level: int | None = None,
    on_session: Callable[[ort.InferenceSession], object] = id,
    wishes: Wishes | None = None,
) -> Model:
    with ThreadPoolExecutor(1) as background:
        chat = background.submit(Chat, folder.path)
        runner = open_runner(folder, device, threads, options, log_level)
    on_session(runner.session)
    return Model(Engine(runner, wishes or Wishes(), options.get("variant")), folder, chat.result())
