"""Runs the `nibble` command from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def nibble(*arguments, cwd=None, typed="", **variables):
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'python'}{os.pathsep}{ROOT / 'models'}"} | variables
    command = [sys.executable, "-m", "onnxruntime_ep_nibble", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, input=typed, capture_output=True, text=True, check=False)


def assert_refused(done, cause):
    """One line that names the cause, and a failing exit."""
    lines = done.stderr.splitlines()
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert lines[-1].startswith("error: ") and cause in lines[-1], done.stderr
