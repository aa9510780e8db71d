"""Runs each test that takes a `target` on every back end, through both entry points.

Select with markers: `-m cpu`, `-m mock`, `-m emulator`, `-m "cuda and ep"`, `-m "cuda and custom_op"`.
"""

import contextlib
import fcntl
import functools
import inspect
import os

import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble._runtime import UnavailableError

from .targets import STAND_INS, Target
from .worker import Worker
from .xpu import emulator_environment

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

TARGETS = ["cpu-ep", "cpu-custom_op", "cuda-ep", "cuda-custom_op", "mock-ep", "xpu-ep", "emulator-ep"]
MARKERS = {
    "cpu": "runs on the CPU kernels",
    "cuda": "runs on an NVIDIA GPU",
    "mock": "runs the CUDA provider on a host-memory stand-in for its kernel library",
    "xpu": "runs on an Intel GPU",
    "emulator": "runs the Intel GPU kernels on a software model of their instructions",
    "ep": "enters through the plugin provider",
    "custom_op": "enters through the custom-op library",
    "ort": "runs ONNX Runtime's own kernels",
    "large": "needs gigabytes or minutes, and runs only with --large",
    "targets(*names)": "runs on these targets only",
    "alone(**environment)": "needs a new process with these variables, and the GPU to itself",
}


def pytest_addoption(parser):
    parser.addoption("--in-process", action="store_true", help="run kernels in pytest's process, for a debugger")
    parser.addoption("--large", action="store_true", help="also run the tests that need gigabytes or minutes")
    parser.addoption("--shard", metavar="I/N", help="run every Nth selected test, from the Ith (counted from 0)")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("targets")
        parts = {name: name.split("-") for name in (chosen.args if chosen else TARGETS)}
        params = [
            pytest.param(Target(*words), id=name, marks=[getattr(pytest.mark, word) for word in words])
            for name, words in parts.items()
        ]
        metafunc.parametrize("target", params)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--large"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("large")])
        items[:] = [item for item in items if not item.get_closest_marker("large")]
    if shard := config.getoption("--shard"):
        index, count = map(int, shard.split("/"))
        items[:] = items[index::count]


class Workers:
    """One process for the plugin as built, one for a copy that has the mock beside it, and one for the emulator."""

    def __init__(self, folders):
        self._folders, self._kept = folders, {}
        self._lock_path = folders.getbasetemp().parent / "gpu.lock"  # the parent is common to xdist's processes

    @functools.cached_property
    def mock_plugin(self):
        from .mock import install

        return install(nibble.get_library_path(), self._folders.mktemp("mock"))

    def new(self, target, environment):
        if target.backend == "mock":
            return Worker({"NIBBLE_LIBRARY": str(self.mock_plugin)} | environment)
        return Worker((emulator_environment() if target.backend == "emulator" else {}) | environment)

    def kept(self, target):
        stand_in = target.backend if target.backend in STAND_INS else None
        if stand_in not in self._kept:
            self._kept[stand_in] = self.new(target, {})
        return self._kept[stand_in]

    @contextlib.contextmanager
    def gpu_lock(self, exclusive):
        """Free device memory is a figure of the whole GPU, so other processes must be still while it is read."""
        with self._lock_path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            yield

    def stop(self):
        with self.gpu_lock(exclusive=False):
            for worker in self._kept.values():
                worker.stop()


@pytest.fixture(scope="session", autouse=True)
def _workers(tmp_path_factory):
    workers = Workers(tmp_path_factory)
    yield workers
    workers.stop()


@pytest.fixture
def mock_plugin(_workers):
    """For a test that starts a process of its own: the NIBBLE_LIBRARY that has the mock beside it."""
    return _workers.mock_plugin


def _run_test(test, arguments):
    try:
        if arguments["target"].on_gpu:
            arguments["target"].require()
    except UnavailableError as reason:
        pytest.skip(str(reason))
    test(**arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Sends a test that takes a `target` to a worker, where asserts are not rewritten: give them messages."""
    __tracebackhide__ = True
    target, workers = pyfuncitem.funcargs.get("target"), pyfuncitem.funcargs["_workers"]
    if not isinstance(target, Target):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    test = functools.partial(_run_test, pyfuncitem.obj, arguments)
    alone = pyfuncitem.get_closest_marker("alone")
    with contextlib.ExitStack() as stack:
        if target.backend == "cuda":
            stack.enter_context(workers.gpu_lock(exclusive=alone is not None))
        if alone:
            worker = workers.new(target, alone.kwargs)
            stack.callback(worker.stop)
            worker.call(test)
        elif pyfuncitem.config.getoption("--in-process") and target.backend not in STAND_INS:
            test()
        else:
            workers.kept(target).call(test)
    return True
