"""Hatchling's hook: builds the libraries, and puts them in the wheel beside the Python package.

With NIBBLE_PREBUILT set to a folder, it packs the libraries in that folder and builds nothing.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLUGIN = "libonnxruntime_ep_nibble.so"
KERNELS = {"cuda": "libnibble_cuda.so", "xpu": "libnibble_xpu.so"}


def build(root: Path) -> list[Path]:
    cargo = [sys.executable, str(root / "scripts/cargo.py")]
    if subprocess.run([*cargo, "build", "--release", "--locked"], cwd=root, check=False).returncode:
        sys.exit("error: the libraries did not build; the cause is above")
    folder = root / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    # Not by what is in the folder: a CPU build leaves an earlier build's kernels there.
    wanted = subprocess.run([*cargo, "--wanted"], check=True, capture_output=True, text=True).stdout.split()
    return [folder / PLUGIN, *(folder / KERNELS[backend] for backend in wanted)]


def prebuilt(folder: Path) -> list[Path]:
    if not (folder / PLUGIN).is_file():
        sys.exit(f"error: NIBBLE_PREBUILT is {folder}, which has no {PLUGIN}")
    return [folder / name for name in (PLUGIN, *KERNELS.values()) if (folder / name).is_file()]


def platform_tag(libraries: list[Path]) -> str:
    """Names the newest glibc whose symbols they use, so that pip refuses the wheel on an older one."""
    plain = sysconfig.get_platform().replace("-", "_")
    minors = [int(minor) for path in libraries for minor in re.findall(rb"\0GLIBC_2\.(\d+)", path.read_bytes())]
    return plain.replace("linux", f"manylinux_2_{max(minors)}") if minors else plain


class Libraries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, given = Path(self.root), os.environ.get("NIBBLE_PREBUILT")
        libraries = prebuilt(root / given) if given else build(root)
        if version != "editable":  # That install finds them in the checkout.
            build_data["force_include"] |= {str(path): f"onnxruntime_ep_nibble/{path.name}" for path in libraries}
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(libraries)}")
