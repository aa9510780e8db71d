"""Runs Cargo with what the build and the Rust tests need, installing the CUDA compiler first if it is wanted.

Run it with the Python of .venv, whose ONNX Runtime the Rust tests load.
"""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CUDA_PINS = Path(__file__).with_name("requirements-cuda.txt")


def wants_cuda() -> bool:
    backends = {name.strip() for name in (os.environ.get("NIBBLE_BACKENDS") or "auto").split(",")}
    return bool(backends & {"all", "cuda"}) or ("auto" in backends and has_nvidia_driver())


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def install_cuda() -> Path:
    """The folder depends on the pins and not on the checkout, so that a compiler cache hits across clones."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    pins = [line for line in CUDA_PINS.read_text().splitlines() if not line.startswith("#")]
    folder = cache / f"cuda-{hashlib.sha256(' '.join(pins).encode()).hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "cuda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Installing the CUDA compiler and CUTLASS into {folder}", file=sys.stderr)
            staging = folder.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", staging, "--requirement", CUDA_PINS], check=True)
            staging.rename(folder)
    return folder


def prepare_cuda() -> None:
    """Provides whichever of the compiler and CUTLASS the user has not chosen."""
    parts = {"NIBBLE_CUDA_HOME": "nvidia/cu13", "NIBBLE_CUTLASS_INCLUDE": "cutlass_library/source/include"}
    for variable, part in parts.items():
        if not os.environ.get(variable):
            os.environ[variable] = str(install_cuda() / part)
    if not (shutil.which("ccache") or shutil.which("sccache")):
        print("Tip: with ccache or sccache installed, a new clone reuses compiled CUDA kernels.", file=sys.stderr)


def main() -> None:
    if not shutil.which("cargo"):
        sys.exit("error: cargo is not on PATH: install Rust")
    if wants_cuda():
        try:
            prepare_cuda()
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: cannot install the CUDA compiler (NIBBLE_BACKENDS=cpu builds without it): {error}")
    for library in Path(sysconfig.get_path("platlib"), "onnxruntime/capi").glob("libonnxruntime.so.*"):
        os.environ.setdefault("ORT_DYLIB_PATH", str(library))
    os.execvp("cargo", ["cargo", *sys.argv[1:]])


if __name__ == "__main__":
    main()
