"""The check before an Intel GPU's first use, on the emulator under the name of the real kernel library."""

import os
import shutil
from unittest import mock

import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.harness.layers import Dense
from onnxruntime_ep_nibble.harness.runtime import Target

from ..memory import small_session
from ..ops.checks import ORT_ERRORS, assert_names
from ..worker import Worker
from . import compile_against_emulator, emulator_environment


def on_a_stand_in(folder, function, **variables):
    compile_against_emulator("faulty.cc", folder / "libnibble_xpu.so", "-shared", "-fPIC")
    plugin = shutil.copy(nibble.get_library_path(), folder)
    worker = Worker(emulator_environment() | {"NIBBLE_XPU_EMULATOR": "0", "NIBBLE_LIBRARY": plugin} | variables)
    worker.call(function)
    worker.stop()


def is_checked_once():
    small_session(Target("emulator", "ep"), Dense())
    with mock.patch.dict(os.environ, FAULTY_KERNEL="float_8x32_k8_f16"):  # a second check would find this
        small_session(Target("emulator", "custom_op"), Dense())


def is_refused_for_good():
    """The node does not use the faulty kernel, and the fault is gone after the first attempt."""
    kernel = os.environ["FAULTY_KERNEL"]
    for route in ("ep", "custom_op"):
        with pytest.raises(ORT_ERRORS) as error:
            small_session(Target("emulator", route), Dense())
        assert_names(error.value, "self-check", kernel, "differs from the CPU")
        os.environ.pop("FAULTY_KERNEL", None)
    small_session(Target("cpu", "ep"), Dense())


def test_a_sound_device_passes(tmp_path):
    on_a_stand_in(tmp_path, is_checked_once)


def test_a_faulty_device_is_an_error(tmp_path):
    on_a_stand_in(tmp_path, is_refused_for_good, FAULTY_KERNEL="float_32x128_f16")
