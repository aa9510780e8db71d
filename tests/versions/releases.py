"""Installs releases of ONNX Runtime into the user's cache, and runs the smoke test in them."""

import fcntl
import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from ..product.command import ROOT, program

TOO_OLD, OLDEST, MIDDLE = "1.23.2", "1.24.1", "1.30.0"
GPU_BUILD = "1.32.0"
# Whatever the registry has today: a release that breaks the plugin should show here first.
NEWEST = "newest"


def _pip(*arguments):
    done = program(sys.executable, "-m", "pip", "--disable-pip-version-check", "--retries=1", *arguments)
    if done.returncode != 0:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"pip cannot reach that release of onnxruntime: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout


def resolve(release):
    if release != NEWEST:
        return release
    return re.search(r"onnxruntime \((.+)\)", _pip("index", "versions", "onnxruntime"))[1]


def _install(package, version):
    """The folders to put before the installed packages."""
    if version in (found.version for found in importlib.metadata.distributions(name=package)):
        return []
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    folder = cache / f"{package}-{version}-{sys.implementation.cache_tag}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "onnxruntime.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            staging = cache / "onnxruntime.partial"
            shutil.rmtree(staging, ignore_errors=True)
            _pip("install", "--no-deps", "--no-compile", "--target", staging, f"{package}=={version}")
            staging.rename(folder)
    return [folder]


def smoke(version, *targets, package="onnxruntime", **variables):
    """The finished process of `smoke.py`."""
    path = os.pathsep.join(map(str, [*_install(package, version), ROOT, ROOT / "python", ROOT / "models"]))
    return program(sys.executable, "-m", "tests.versions.smoke", version, *targets, PYTHONPATH=path, **variables)
