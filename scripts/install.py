"""Installs toolchains into the user's cache, each once."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

RATTLER_PIN = "py-rattler==0.30.0"
RATTLER_PROGRAM = """
import asyncio, sys
sys.path.insert(0, sys.argv[1])
import rattler
async def install(folder, *pins):
    packages = await rattler.solve(["conda-forge"], pins, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, folder, show_progress=False)
asyncio.run(install(*sys.argv[2:]))
"""


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def read_pins(file: Path) -> list[str]:
    return [line for line in file.read_text().splitlines() if not line.startswith("#")]


def folder_for(name: str, pins: list[str]) -> Path:
    """It depends on the pins and not on the checkout, so that a compiler cache hits across clones."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    return cache / f"{name}-{hashlib.sha256(' '.join(pins).encode()).hexdigest()[:8]}"


def is_installed(folder: Path) -> bool:
    return folder.exists() and not folder.with_suffix(".partial").exists()


def once(folder: Path, what: str, install: Callable[[Path], None]) -> Path:
    """Installs in place, since a conda environment cannot be moved. An interrupted install starts again."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(folder):
            print(f"Installing {what} into {folder}", file=sys.stderr)
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            shutil.rmtree(partial)
    return folder


def from_pypi(name: str, what: str, pins: list[str]) -> Path:
    def install(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", str(folder), *pins], check=True, stdout=sys.stderr)

    return once(folder_for(name, pins), what, install)


def from_conda_forge(name: str, what: str, pins: list[str]) -> Path:
    """With the user's conda if there is one, since that knows their mirrors."""

    def install(folder: Path) -> None:
        if conda := next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None):
            command = [conda, "create", "-q", "-y", "-p", str(folder), "--override-channels", "-c", "conda-forge"]
        else:
            rattler = from_pypi("rattler", "a conda installer", [RATTLER_PIN])
            command = [sys.executable, "-c", RATTLER_PROGRAM, str(rattler), str(folder)]
        subprocess.run([*command, *pins], check=True, stdout=sys.stderr)

    return once(folder_for(name, pins), what, install)
