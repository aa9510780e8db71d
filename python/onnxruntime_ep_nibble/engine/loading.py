"""Opens an exported folder."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import onnxruntime as ort

from nibble_models.chat import Chat
from nibble_models.external import follow_links, read_unchecked_graph, require_own_weights
from nibble_models.folder import Folder
from nibble_models.hub import find_export
from nibble_models.recipes import DEFAULT_CHOICE, Choice
from nibble_models.sampling import require_integer

from .. import _choose, _open
from .core import Engine
from .graph import adapt
from .model import Model
from .plain import PlainRunner
from .planning import Wishes
from .runner import SessionRunner

_MAX_THREADS = 1024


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
    settings, model = ort.SessionOptions(), read_unchecked_graph(folder.graph)
    as_read = deepcopy(model)
    if log_level is not None:
        settings.log_severity_level = log_level
    if threads is not None:
        require_integer("threads", threads, 1, _MAX_THREADS)
        settings.intra_op_num_threads = threads
    weights = follow_links(model, folder.graph)
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    adapt(model.graph, folder)
    # A request's tokens and lengths are checked before it starts.
    options = ({"integers": "device"} if folder.shares_cache else {}) | dict(options)
    serialized = model.SerializeToString()
    del model
    with ThreadPoolExecutor(1) as background:
        checked = background.submit(require_own_weights, as_read, folder.graph)
        try:
            return PlainRunner(_open(serialized, device, options, settings), folder)
        finally:
            checked.result()  # Damage would also be the cause of any other error.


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
