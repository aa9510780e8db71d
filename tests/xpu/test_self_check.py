"""The check before an Intel GPU's first use.

A copy of the plugin finds the emulator under the name of the real kernel library. It shares the process with the other
tests, so the kernels that those have compiled are not compiled again.
"""

import contextlib
import os
import shutil
from unittest import mock

import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.nodes.layers import Dense

from ..memory import small_session
from ..ops.checks import ORT_ERRORS, assert_names
from ..targets import Target
from . import compile_against_emulator

pytestmark = pytest.mark.targets("emulator-custom_op")
KERNEL = "float_32x128_f16"  # which no dense node uses


@contextlib.contextmanager
def on_a_stand_in(folder):
    compile_against_emulator("faulty.cc", folder / "libnibble_xpu.so", "-shared", "-fPIC")
    plugin = shutil.copy(nibble.get_library_path(), folder)
    with mock.patch.dict(os.environ, NIBBLE_XPU_EMULATOR="0", NIBBLE_LIBRARY=plugin):
        yield


def test_a_sound_device_is_checked_once(target, tmp_path):
    with on_a_stand_in(tmp_path):
        small_session(target, Dense())
        os.environ["FAULTY_KERNEL"] = KERNEL
        small_session(target, Dense())


def test_a_faulty_device_is_refused_for_good(target, tmp_path):
    with on_a_stand_in(tmp_path):
        for faulty in (KERNEL, "none"):
            os.environ["FAULTY_KERNEL"] = faulty
            with pytest.raises(ORT_ERRORS) as error:
                small_session(target, Dense())
            assert_names(error.value, "self-check", KERNEL, "differs from the CPU")
        small_session(Target("cpu", "custom_op"), Dense())
