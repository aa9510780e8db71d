"""Calls the CUDA kernel library, or its mock, with no plugin between."""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np

import onnxruntime_ep_nibble as nibble


class Address(ctypes.c_void_p):
    """Tells an address from the integers of a launch."""


def address_of(array):
    return Address(array.ctypes.data)


def structure(*fields):
    """A C structure of addresses, 32-bit integers and other such structures."""
    kinds = [type(field) if isinstance(field, Address | ctypes.Structure) else ctypes.c_int32 for field in fields]
    named = [(f"field{index}", kind) for index, kind in enumerate(kinds)]
    return type("Structure", (ctypes.Structure,), {"_fields_": named})(*fields)


class Library(contextlib.ExitStack):
    """Gives back all memory as it exits."""

    def __init__(self):
        super().__init__()
        self.symbols = ctypes.CDLL(Path(nibble.get_library_path()).with_name("libnibble_cuda.so"))
        self.symbols.nibble_last_error.restype = ctypes.c_char_p
        self.stream = self.new_stream()

    def call(self, name, *arguments):
        if getattr(self.symbols, f"nibble_{name}")(*arguments):
            raise RuntimeError(self.symbols.nibble_last_error().decode())

    def enqueue(self, name, *arguments, stream=None):
        self.call(name, structure(0, stream or self.stream), *arguments)

    def launch(self, name, *fields):
        self.enqueue(name, ctypes.byref(structure(*fields)))

    def new_stream(self):
        self.call("stream_create", 0, ctypes.byref(stream := Address()))
        return stream

    def copy(self, to, source, size, stream=None):
        self.enqueue("copy", to, source, ctypes.c_size_t(size), stream=stream)

    def upload(self, array):
        array = np.ascontiguousarray(array)
        self.call("allocate", 0, ctypes.c_size_t(array.nbytes), ctypes.byref(address := Address()))
        self.callback(self.call, "free", 0, address)
        self.copy(address, address_of(array), array.nbytes)
        self.enqueue("stream_sleep")
        return address

    def download(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        self.copy(address_of(array), address, array.nbytes)
        self.enqueue("stream_sleep")
        return array

    def pinned(self, shape, dtype):
        """An array of zeros."""
        count = int(np.prod(shape))
        size = -(-count * np.dtype(dtype).itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        array = np.frombuffer(mmap.mmap(-1, size), dtype, count).reshape(shape)
        self.call("pin", 0, address_of(array), ctypes.c_size_t(size))
        self.callback(lambda: self.call("unpin", 0, address_of(array)))
        return array
