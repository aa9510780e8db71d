"""A child process that runs test functions.

ONNX Runtime keeps one set of plugin devices per process, so the mock GPU needs a process apart. Using one for the
other back ends too makes a crash, a hang or a faulted CUDA context fail one test instead of the whole run.
"""

import faulthandler
import multiprocessing
import os
import traceback
from unittest import mock

import pytest

HANG_SECONDS = 300


def _serve(connection):
    faulthandler.enable(os.dup(2))
    while call := connection.recv():
        function, arguments = call
        try:
            function(**arguments)
            connection.send(("passed", ""))
        except pytest.skip.Exception as skip:
            connection.send(("skipped", skip.msg))
        except (AssertionError, pytest.fail.Exception):
            connection.send(("failed", traceback.format_exc(chain=False)))
        except Exception:
            connection.send(("broken", traceback.format_exc(chain=False)))


class Worker:
    """Starts at its first call, and again after a call that left it in doubt."""

    def __init__(self, environment):
        self._environment = environment
        self._process = self._connection = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with mock.patch.dict(os.environ, self._environment):  # the C library reads some before any code of ours runs
            self._process.start()
        theirs.close()

    def call(self, function, **arguments):
        """Passes, skips or fails the current test as `function` does. It and its arguments are pickled."""
        __tracebackhide__ = True
        if self._process is None:
            self._start()
        self._connection.send((function, arguments))
        try:
            outcome, text = self._connection.recv() if self._connection.poll(HANG_SECONDS) else ("hung", "it hung")
        except EOFError:
            self._process.join()
            outcome, text = "crashed", f"the process died with exit code {self._process.exitcode}"
        if outcome == "skipped":
            pytest.skip(text)
        if outcome not in ("passed", "failed"):
            self._process.kill()
            self._process.join()
            self._process = None
        if outcome != "passed":
            pytest.fail(text, pytrace=False)

    def stop(self):
        """The process must exit cleanly with the plugin still loaded."""
        process, self._process = self._process, None
        if process is not None:
            self._connection.send(None)
            process.join(HANG_SECONDS)
            assert process.exitcode == 0, f"the worker ended with exit code {process.exitcode}"
