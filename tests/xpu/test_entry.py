"""How a user reaches an Intel GPU, and what they are told when they cannot."""

import shutil
import sys

import numpy as np
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.nodes.layers import Dense

from ..ops.cases import CASES
from ..ops.checks import ORT_ERRORS, Trial, assert_names, model_of
from ..product import command
from . import built

CUSTOM_OP_CASES = [
    "dense-no-rows",
    "dense-f32-n37-k77",
    "dense-f16-unaligned",
    "dense-fed-weights",
    "experts-f16-gpt-oss",
    "experts-f16-unquantized",
    "experts-normalized-router-weights",
]


def model():
    rng, layer = np.random.default_rng(0), Dense()
    return model_of(layer.node(rng), layer.feeds(rng, 1))


@pytest.mark.targets("xpu-custom_op", "emulator-custom_op")
@pytest.mark.parametrize("case", CUSTOM_OP_CASES)
def test_custom_ops_run_there_when_asked(target, case):
    Trial(CASES[case]).check(target)


@pytest.mark.targets("xpu-custom_op", "emulator-custom_op")
@pytest.mark.parametrize(("device", "cause"), [("xpu:99", "no xpu:99"), ("xpu:", "xpu, xpu:N"), ("tpu", "xpu, xpu:N")])
def test_a_wrong_device_is_named(target, device, cause):
    with pytest.raises(ORT_ERRORS) as error:
        target.session(model(), {"device": device})
    assert_names(error.value, cause)


@pytest.mark.targets("cpu-ep")
def test_a_provider_does_not_ignore_the_device_option(target):
    with pytest.raises(ORT_ERRORS, match="device is for the custom ops"):
        target.session(model(), {"device": "xpu"})


@pytest.mark.alone(ONEAPI_DEVICE_SELECTOR="*:fpga", NIBBLE_XPU_EMULATOR="0")
@pytest.mark.targets("cpu-custom_op")
def test_with_no_device_the_error_says_what_to_install(target):
    built("xpu")
    with pytest.raises(ORT_ERRORS, match="install Intel's compute runtime"):
        target.session(model(), {"device": "xpu"})
    with pytest.raises(RuntimeError, match=r"no device xpu .* compute runtime"):
        nibble.session(model(), "xpu")


@pytest.mark.parametrize("line", ['"$0" scripts/xpu.py run "$0" "$@"', 'eval "$("$0" scripts/xpu.py env)"; "$0" "$@"'])
def test_one_command_sets_up_the_emulator(line):
    built("xpu_emulator")
    devices = (sys.executable, "-m", "onnxruntime_ep_nibble", "devices")
    done = command.program("sh", "-c", line, *devices, cwd=command.ROOT, PYTHONPATH="python:models")
    assert "xpu:0: Xe emulator on " in command.output(done)


def test_with_no_runtime_the_plugin_loads_and_says_what_to_install(tmp_path):
    """A copy of the kernel library is away from the toolchain, whose runtime it would find."""
    shutil.copy(built("xpu"), tmp_path)
    plugin = shutil.copy(nibble.get_library_path(), tmp_path)
    done = command.nibble("devices", NIBBLE_LIBRARY=plugin, LD_LIBRARY_PATH=None, NIBBLE_XPU_EMULATOR=None)
    if "libsycl" not in command.output(done) and "libsycl" in command.program("/sbin/ldconfig", "-p").stdout:
        pytest.skip("this machine has a SYCL runtime of its own")
    assert "cpu:0" in done.stdout and "xpu:0" not in done.stdout
    assert_names(done.stdout, r"XpuExecutionProvider is not offered: .*libsycl.*pip install intel-sycl-rt")
