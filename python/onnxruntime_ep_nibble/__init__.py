"""Finds the Nibble plugin and opens ONNX Runtime sessions on it.

ONNX Runtime comes in several flavours, so this package depends on none and imports it only in `session`. The names in
`__all__` are its interface; the subpackages serve the `nibble` command.
"""

from __future__ import annotations

import os
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtEpDevice

__all__ = ["get_ep_names", "get_library_path", "session"]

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
    "'onnxruntime-ep-nibble[xpu]') and a build with NIBBLE_BACKENDS=xpu; `nibble devices` says which is missing",
}
_registration = threading.Lock()


def get_library_path() -> str:
    """The plugin's absolute path: `NIBBLE_LIBRARY` if set, else the copy in this package, else the checkout's build."""
    if chosen := os.environ.get("NIBBLE_LIBRARY"):
        if not os.path.isfile(chosen):
            raise FileNotFoundError(f"NIBBLE_LIBRARY is {chosen}, which is not a file")
        return os.path.abspath(chosen)
    package = Path(__file__).resolve().parent
    folders = [package]
    checkout = package.parent.parent
    if (checkout / "Cargo.toml").is_file():
        folders.append(checkout / os.environ.get("CARGO_TARGET_DIR", "target") / "release")
    for folder in folders:
        if (folder / _LIBRARY).is_file():
            return str(folder / _LIBRARY)
    raise FileNotFoundError(f"{_LIBRARY} is not in {folders[-1]}: run `make build`, or set NIBBLE_LIBRARY to its path")


def get_ep_names() -> list[str]:
    """The names of the plugin's execution providers, whether or not this machine has a device for each."""
    return list(_PROVIDERS.values())


def session(model: str | bytes | os.PathLike[str], device: str = "auto", **options: str | int) -> InferenceSession:
    """Opens `model`, a path or a serialized model, on one of the plugin's providers.

    `device` is "auto" (a GPU if there is one), "cpu", "cuda", "xpu" (an Intel GPU), "cuda:N" or "xpu:N". `options` are
    provider options, such as `accuracy_level=4`. Nodes that the plugin does not take run on ONNX Runtime's CPU
    provider; the session's `get_provider_graph_assignment_info()` says which.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime as ort
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Nibble needs ONNX Runtime: pip install onnxruntime", name=error.name) from error

    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.add_provider_for_devices([_choose(device)[1]], {key: str(value) for key, value in options.items()})
    # With its fallback on, ONNX Runtime answers our errors by running the model without us.
    return ort.InferenceSession(model, settings, enable_fallback=False)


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
    import onnxruntime as ort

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
