"""What is particular to the Intel GPU back end. The case list runs on it too, in `tests/ops`."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

import onnxruntime_ep_nibble as nibble
import xpu as toolchain

HERE = Path(__file__).resolve().parent
KERNELS = HERE.parents[1] / "kernels"


def built(name):
    """A kernel library's path, or a skip."""
    path = Path(nibble.get_library_path()).with_name(f"libnibble_{name}.so")
    if not path.exists():
        pytest.skip("the Intel GPU back end is not built: NIBBLE_BACKENDS=xpu")
    return path


def emulator_environment():
    built("xpu_emulator")
    return toolchain.emulator_environment()


def compile_against_emulator(source, product, *flags):
    """With the host's compiler."""
    emulator = built("xpu_emulator")
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", f"-I{KERNELS / 'include'}", HERE / source]
    linking = ["-Wl,--no-as-needed,--allow-shlib-undefined", emulator]
    subprocess.run([*command, *flags, *linking, "-o", product], check=True)
    return product
