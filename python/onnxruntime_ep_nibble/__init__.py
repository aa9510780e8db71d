"""Finds the Nibble plugin, opens ONNX Runtime sessions on it, and loads models to generate text with.

ONNX Runtime comes in several flavours, so this package depends on none and imports it only when it is needed. The names
in `__all__` are its interface; the subpackages serve those and the `nibble` command.
"""

from __future__ import annotations

import os
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from ._messages import cause_of

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtEpDevice, SessionOptions

    from .engine.model import Model

__all__ = ["get_ep_names", "get_library_path", "load", "session"]

# ONNX Runtime's wheels report usage unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_RECORD_KEY = "session.record_ep_graph_assignment_info"
_CHOICE_KEY = "nibble_session.providers"
_LIBRARY = "libonnxruntime_ep_nibble.so"
# Fastest first: "auto" takes the first that has a device.
_PROVIDERS = {
    "cuda": "NibbleCudaExecutionProvider",
    "xpu": "NibbleXpuExecutionProvider",
    "cpu": "NibbleCpuExecutionProvider",
}
_NEEDS = {
    "cuda": "; CUDA needs an NVIDIA driver and a build with NIBBLE_BACKENDS=cuda",
    "xpu": "; an Intel GPU needs Intel's compute runtime (libze-intel-gpu1), the SYCL runtime (pip install "
    "intel-sycl-rt==2025.3.2) and a build with NIBBLE_BACKENDS=xpu; `nibble devices` says which is missing",
}
_registration = threading.Lock()


def get_library_path() -> str:
    """The plugin's absolute path: `NIBBLE_LIBRARY` if set, else the copy in this package, else the checkout's build."""
    if chosen := os.environ.get("NIBBLE_LIBRARY"):
        if not os.path.isfile(chosen):
            raise FileNotFoundError(f"NIBBLE_LIBRARY is {chosen}, which is not a file")
        return os.path.abspath(chosen)
    folders = [Path(__file__).resolve().parent]
    if checkout := _checkout():
        folders.append(checkout / os.environ.get("CARGO_TARGET_DIR", "target") / "release")
    for folder in folders:
        if (folder / _LIBRARY).is_file():
            return str(folder / _LIBRARY)
    raise FileNotFoundError(f"{_LIBRARY} is not in {folders[-1]}: run `make build`, or set NIBBLE_LIBRARY to its path")


def _checkout() -> Path | None:
    """The source tree that this package is in, unless it is installed."""
    root = Path(__file__).resolve().parents[2]
    return root if (root / "Cargo.toml").is_file() else None


def get_ep_names() -> list[str]:
    """The names of the plugin's execution providers, whether or not this machine has a device for each."""
    return list(_PROVIDERS.values())


def session(
    model: str | bytes | os.PathLike[str],
    device: str = "auto",
    sess_options: SessionOptions | None = None,
    *,
    gpu_memory: str | int | None = None,
    **options: str | int,
) -> InferenceSession:
    """Opens `model`, a path or a serialized model, on one of the plugin's providers.

    `device` is "auto" (a GPU if there is one), "cpu", "cuda", "xpu" (an Intel GPU), "cuda:N" or "xpu:N". `options` are
    provider options, such as `accuracy_level=4`. Nodes that the plugin does not take run on ONNX Runtime's CPU
    provider; the session's `get_provider_graph_assignment_info()` says which.

    On an NVIDIA GPU, the experts that do not fit stay in the host's memory, and the logger `onnxruntime_ep_nibble` says
    so. `gpu_memory`, such as "10GB" or a number of bytes, caps all that the process holds on that GPU.

    `sess_options` gets the providers, and a thread count if it has none. So it can be used again only with the same
    `device` and `options`.
    """
    from ._placement import QUIET, announce, last_placement

    given = _texts(options, gpu_memory)
    if not _choose(device)[0].startswith("cuda"):
        return _open(model, device, given, sess_options)
    opened = _open(model, device, QUIET | given, sess_options)
    if placement := last_placement():
        announce(placement.summary, placement, given)
    return opened


def load(
    name_or_folder: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    gpu_memory: str | int | None = None,
    recipe: str | None = None,
    bits: int | None = None,
    block_size: int | None = None,
    max_batch: int | None = None,
    batch_tokens: int | None = None,
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    **options: str | int,
) -> Model:
    """Opens an exported folder, or a checkpoint, a GGUF file or a Hugging Face name, which is exported on first use.

    It needs the extra `cli`. `recipe`, `bits` and `block_size` choose the export, as they do for `nibble export`.
    `device`, `gpu_memory` and `options` are as for `session`, but on a CPU `accuracy_level` is 4 unless it is given.
    `threads` do the CPU's work, which on a GPU is that of the experts in the host's memory.

    A step has at most `max_batch` sequences and `batch_tokens` tokens, and the caches hold at most `cache_tokens`. By
    default these follow the device and its free memory. With `prefix_cache`, a prompt reuses what an earlier one read.
    """
    from nibble_models.recipes import Choice

    from .engine import loading
    from .engine.placing import require_size
    from .engine.planning import Wishes

    wishes = Wishes(max_batch, batch_tokens, cache_tokens, prefix_cache)
    given = _texts(options, gpu_memory)
    if gpu_memory is not None:
        require_size(given["gpu_memory"])
    folder = loading.find_folder(os.fspath(name_or_folder), device, Choice(recipe, bits, block_size))
    return loading.open_model(folder, device, threads, loading.fast_options(device, given), wishes)


def _texts(options: dict[str, str | int], gpu_memory: str | int | None) -> dict[str, str]:
    capped = {} if gpu_memory is None else {"gpu_memory": gpu_memory}
    return {key: str(value) for key, value in (options | capped).items()}


def _open(
    model: str | bytes | os.PathLike[str],
    device: str,
    options: dict[str, str],
    settings: SessionOptions | None,
    rest: tuple[str, dict[str, str]] | None = None,
) -> InferenceSession:
    """`rest` is a second device with its options, for the nodes that the first leaves."""
    name, chosen = _choose(device)
    import onnxruntime as ort

    settings = settings or ort.SessionOptions()
    choice = repr((name, sorted(options.items())))
    if not settings.has_providers():
        _add_providers(settings, [(chosen, options), *([(_choose(rest[0])[1], rest[1])] if rest else [])])
        settings.add_session_config_entry(_CHOICE_KEY, choice)
    elif _entry(settings, _CHOICE_KEY) != choice:
        raise ValueError("sess_options already has providers, for another device or other options: pass a new one")
    # Left to itself, ONNX Runtime takes every core of the machine, and pins threads to cores that the process lacks.
    settings.intra_op_num_threads = settings.intra_op_num_threads or _count_threads(chosen)
    try:
        # With its fallback on, ONNX Runtime answers our errors by running the model without us.
        return ort.InferenceSession(model, settings, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        if type(error).__module__.startswith("onnxruntime"):
            error.args = (cause_of(error),)
        raise


def _add_providers(settings: SessionOptions, devices: list[tuple[OrtEpDevice, dict[str, str]]]) -> None:
    import onnxruntime as ort

    if _entry(settings, _RECORD_KEY) is None:
        settings.add_session_config_entry(_RECORD_KEY, "1")
    for device, options in devices:
        settings.add_provider_for_devices([device], options)
    # ONNX Runtime warns of every model that has nodes on its CPU provider, unless that provider was asked for.
    if _entry(settings, "session.disable_cpu_ep_fallback") != "1":
        fallback = next(entry for entry in ort.get_ep_devices() if entry.ep_name == "CPUExecutionProvider")
        settings.add_provider_for_devices([fallback], {})


def _entry(settings: SessionOptions, key: str) -> str | None:
    try:
        return str(settings.get_session_config_entry(key))
    except RuntimeError:
        return None


def _count_threads(chosen: OrtEpDevice) -> int:
    """One for each core that the process may use, within its CPU quota, which the plugin has read."""

    def core_of(processor: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(processor)

    return min(len(set(map(core_of, os.sched_getaffinity(0)))), int(chosen.ep_metadata["host_threads"]))


def _choose(device: str) -> tuple[str, OrtEpDevice]:
    parsed = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", device)
    if device != "auto" and (parsed is None or parsed[1] not in _PROVIDERS):
        raise ValueError(f"unknown device {device!r}: choose from auto, {', '.join(_PROVIDERS)}, cuda:N, xpu:N")
    found = _devices()
    for name, entry in found.items():
        if device == "auto" or name in (device, f"{device}:0"):
            return name, entry
    advice = _NEEDS.get(device.partition(":")[0], "")
    raise RuntimeError(f"there is no device {device} (found: {', '.join(found) or 'none'}){advice}")


def _devices() -> dict[str, OrtEpDevice]:
    """The plugin's devices by names such as "cuda:0", fastest first. Registers the plugin unless someone has."""
    try:
        import onnxruntime as ort
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Nibble needs ONNX Runtime: pip install onnxruntime", name=error.name) from error

    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # Which ONNX Runtime has missed, if it was imported first.
        ort.disable_telemetry_events()
    if not hasattr(ort, "register_execution_provider_library"):
        raise RuntimeError(f"Nibble needs ONNX Runtime 1.24 or newer, and this is {ort.__version__}")
    with _registration:
        if not any(entry.ep_name in _PROVIDERS.values() for entry in ort.get_ep_devices()):
            ort.register_execution_provider_library("nibble", get_library_path())
        entries = ort.get_ep_devices()
    return {
        f"{kind}:{index}": entry
        for kind, provider in _PROVIDERS.items()
        for index, entry in enumerate(entry for entry in entries if entry.ep_name == provider)
    }
