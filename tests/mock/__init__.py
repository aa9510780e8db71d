"""A stand-in for the CUDA kernel library, on which the provider's device path runs without a GPU.

docs/testing.md says what it checks, and lists its settings.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNELS = HERE.parents[1] / "kernels"


def _is_decoder_kernel(path: Path) -> bool:
    return path.name.startswith("attention") or '#include "decoder.cuh"' in path.read_text()


def install(plugin_path: str | Path, folder: str | Path) -> Path:
    """Compiles the mock into `folder`, copies the plugin beside it, and returns the copy: load that one."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # First, so that naming the plugin's own folder fails before its real kernel library is overwritten.
    plugin = Path(shutil.copy(plugin_path, folder))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    sources = [path for path in sorted(KERNELS.glob("cuda/*.cu")) if _is_decoder_kernel(path)]
    (folder / "decoder_sources.h").write_text("".join(f'#include "{path}"\n' for path in sources))
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{KERNELS / 'include'}", f"-I{folder}"]
    subprocess.run([*compiler, *flags, HERE / "library.cc", "-o", folder / "libnibble_cuda.so"], check=True)
    return plugin
