"""A stand-in for the CUDA kernel library, on which the provider's device path runs without a GPU.

docs/testing.md says what it checks, and lists its settings.
"""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent


def install(plugin_path: str | Path, folder: str | Path) -> Path:
    """Compiles the mock into `folder`, copies the plugin beside it, and returns the copy: load that one."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # First, so that naming the plugin's own folder fails before its real kernel library is overwritten.
    plugin = Path(shutil.copy(plugin_path, folder))
    subprocess.run([HERE / "build.sh", folder / "libnibble_cuda.so"], check=True)
    return plugin
