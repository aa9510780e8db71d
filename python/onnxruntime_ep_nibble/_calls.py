"""The plugin's functions that are not reached through ONNX Runtime."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_size_t, c_void_p
from functools import cache

import onnxruntime_ep_nibble as nibble


class Calls(ctypes.Structure):
    """The table of the plugin's memory_calls.rs."""

    _fields_ = (
        ("last_error", CFUNCTYPE(c_char_p)),
        ("allocate", CFUNCTYPE(c_int32, c_size_t, c_size_t, POINTER(c_size_t), POINTER(c_size_t))),
        ("release", CFUNCTYPE(None, c_size_t)),
        ("free_bytes", CFUNCTYPE(c_int32, c_size_t, POINTER(c_size_t))),
        *((name, CFUNCTYPE(c_int32, c_size_t, c_void_p, c_void_p, c_size_t)) for name in ("send", "copy", "read")),
        ("placement", CFUNCTYPE(c_char_p)),
        ("host_free_bytes", CFUNCTYPE(c_int32, POINTER(c_size_t))),
    )


@cache
def calls() -> Calls:
    return Calls.from_address(int(nibble._choose("cpu")[1].ep_metadata["memory_calls"]))
