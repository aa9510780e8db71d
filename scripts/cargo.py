"""Runs Cargo with what the build and the Rust tests need, installing the GPU compilers first if they are wanted.

Run it with the Python of .venv, whose ONNX Runtime the Rust tests load. With `--wanted` it only names those GPU
back ends.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import install
import xpu


def wanted() -> list[str]:
    """The GPU back ends that NIBBLE_BACKENDS asks for on this machine."""
    named = {name.strip() for name in (os.environ.get("NIBBLE_BACKENDS") or "auto").split(",")}
    usable = {"cuda": lambda: install.can_load("libcuda.so.1"), "xpu": xpu.is_usable}
    return [name for name, is_usable in usable.items() if named & {"all", name} or ("auto" in named and is_usable())]


def prepare_cuda() -> None:
    """Provides whichever of the compiler and CUTLASS the user has not chosen."""
    parts = {"NIBBLE_CUDA_HOME": "nvidia/cu13", "NIBBLE_CUTLASS_INCLUDE": "cutlass_library/source/include"}
    pins = install.read_pins(Path(__file__).with_name("requirements-cuda.txt"))
    for variable, part in parts.items():
        if not os.environ.get(variable):
            os.environ[variable] = str(install.from_pypi("cuda", "the CUDA compiler and CUTLASS", pins) / part)
    if not (shutil.which("ccache") or shutil.which("sccache")):
        print("Tip: with ccache or sccache installed, a new clone reuses compiled CUDA kernels.", file=sys.stderr)


def main() -> None:
    if sys.argv[1:] == ["--wanted"]:
        print(*wanted())
        return
    if not shutil.which("cargo"):
        sys.exit("error: cargo is not on PATH: install Rust")
    for backend in wanted():
        try:
            {"cuda": prepare_cuda, "xpu": xpu.prepare_build}[backend]()
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: cannot install the {backend} tools (NIBBLE_BACKENDS=cpu builds without them): {error}")
    for library in Path(sysconfig.get_path("platlib"), "onnxruntime/capi").glob("libonnxruntime.so.*"):
        os.environ.setdefault("ORT_DYLIB_PATH", str(library))
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # For ninja.
    os.execvp("cargo", ["cargo", *sys.argv[1:]])


if __name__ == "__main__":
    main()
