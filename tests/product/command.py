"""Runs programs as a user would, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def program(*command, cwd=None, typed="", **variables):
    """A variable that is None is unset."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, input=typed, capture_output=True, text=True, check=False
    )


def python(*arguments, **settings):
    """With the checkout's packages, before those that this process was given."""
    folders = [ROOT / "python", ROOT / "models", *filter(None, [os.environ.get("PYTHONPATH")])]
    return program(sys.executable, *arguments, PYTHONPATH=os.pathsep.join(map(str, folders)), **settings)


def nibble(*arguments, **settings):
    return python("-m", "onnxruntime_ep_nibble", *arguments, **settings)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_refused(done, cause):
    """It ends on one line that names the cause, and with a failing exit."""
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert last.startswith("error: ") and cause in last, done.stderr
