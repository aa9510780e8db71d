"""Opens an exported folder."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

from onnx import ModelProto

from nibble_models.chat import Chat
from nibble_models.external import read_unchecked_graph, require_own_weights
from nibble_models.folder import Folder
from nibble_models.hub import find_export
from nibble_models.recipes import DEFAULT_CHOICE, Choice
from nibble_models.sampling import require_integer

from .. import _choose, _open
from .._log import FATAL
from .._placement import announce, last_placement
from .adapted import Adapted, with_either
from .budget import Planner, for_requests
from .core import Engine
from .independence import UnpackableError
from .model import Model
from .packed import PackedRunner
from .placing import Agreement, RefusedError, agree
from .plain import PlainRunner
from .planning import Wishes
from .runner import SessionRunner

_MAX_THREADS = 1024
_REFUSAL = "runs only where"  # In the error about a node of our own domain that no provider has taken.
_USUAL = partial(for_requests, Wishes())
_log = logging.getLogger("onnxruntime_ep_nibble")


def find_folder(model: str, device: str, choice: Choice = DEFAULT_CHOICE) -> Folder:
    _choose(device)  # Before any download.
    return Folder.open(find_export(model, choice))


def fast_options(device: str, options: Mapping[str, str]) -> dict[str, str]:
    """On a CPU, activations are rounded to int8 unless the options say otherwise."""
    name, _ = _choose(device)
    return ({"accuracy_level": "4"} if name.startswith("cpu") else {}) | dict(options)


def is_cuda(device: str) -> bool:
    return _choose(device)[0].startswith("cuda")


def foresee(folder: Folder, device: str, options: Mapping[str, str], planner: Planner) -> Agreement:
    """What `open_runner` would place where on an NVIDIA GPU, or its refusal. It reads no weight."""
    as_read = read_unchecked_graph(folder.graph)
    return with_either(as_read, folder, device, options, FATAL, partial(agree, planner=planner, is_exact=True))[0]


def open_runner(
    folder: Folder,
    device: str,
    threads: int | None,
    options: Mapping[str, str],
    log_level: int | None = None,
    planner: Planner = _USUAL,
) -> SessionRunner:
    """The packed one, unless the graph or the options rule it out."""
    if threads is not None:
        require_integer("threads", threads, 1, _MAX_THREADS)
        options = ({"host_threads": str(threads)} if is_cuda(device) else {}) | dict(options)
    as_read = read_unchecked_graph(folder.graph)
    with ThreadPoolExecutor(1) as background:
        check = cache(partial(background.submit, require_own_weights, as_read, folder.graph))
        load = partial(_load, planner=planner, threads=threads, before_weights=check)
        try:
            runner, reason = with_either(as_read, folder, device, options, log_level, load)
        except RefusedError:
            raise
        except Exception:
            check().result()  # Damage would also be the cause of any other error.
            raise
        check().result()
    if reason:
        is_asked_for = options.get("operators") == "quantized"
        _log.log(logging.INFO if is_asked_for else logging.WARNING, "Nibble runs sequences one by one: %s", reason)
    if runner.agreement:
        announce(runner.agreement.describe(), runner.agreement.placement, options)
    return runner


def _load(graph: Adapted, planner: Planner, threads: int | None, before_weights: Callable[[], object]) -> SessionRunner:
    agreed = agree(graph, planner) if is_cuda(graph.device) else None
    if agreed and agreed.placement.refusal:
        raise RefusedError(agreed.placement.refusal)
    before_weights()
    serialized, graph.model = graph.model.SerializeToString(), ModelProto()  # A graph may hold its weights.
    try:
        session = _open(serialized, graph.device, graph.options, graph.settings(threads), graph.rest)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        if graph.packing and _REFUSAL in str(error):  # For a reason that shows only among the node's neighbours.
            raise UnpackableError(str(error)) from None
        raise
    runner = PackedRunner(session, graph.folder, graph.packing) if graph.packing else PlainRunner(session, graph.folder)
    runner.agreement = agreed and Agreement(last_placement() or agreed.placement, agreed.budget)
    return runner


def start_engine(runner: SessionRunner, wishes: Wishes, variant: str | None) -> Engine:
    """`runner` was opened for these wishes."""
    agreed = runner.agreement
    if agreed is None or agreed.tight_limits is None:
        return Engine(runner, wishes, variant)
    return Engine(runner, wishes, variant, replace(agreed.tight_limits, streamed=agreed.placement.stream_tokens))


def open_model(
    folder: Folder,
    device: str,
    threads: int | None,
    options: Mapping[str, str],
    wishes: Wishes,
    log_level: int | None = None,
    on_runner: Callable[[SessionRunner], object] = id,
) -> Model:
    with ThreadPoolExecutor(1) as background:
        chat = background.submit(Chat, folder.path)
        runner = open_runner(folder, device, threads, options, log_level, partial(for_requests, wishes))
    on_runner(runner)
    placement = runner.agreement.placement if runner.agreement else None
    return Model(start_engine(runner, wishes, options.get("variant")), folder, chat.result(), placement)
