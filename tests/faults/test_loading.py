"""Faults in meeting a runtime or a machine other than the developer's."""

import os
import shutil
from unittest import mock

import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.nodes.layers import Experts

from ..memory import small_session
from ..product.command import output
from ..versions.releases import OLDEST, smoke


def test_built_against_a_newer_runtime(mock_plugin):
    """No table of ours may claim a version that the host lacks, and no call may be one that it lacks.

    A GPU's provider has the most of both. `tests/versions` has the other releases, and one that is too old.
    """
    done = smoke(OLDEST, "mock-ep", NIBBLE_LIBRARY=mock_plugin)
    assert output(done).split() == ["mock-ep"]
    assert "API version" not in done.stderr


@pytest.mark.alone(NIBBLE_MOCK_DEVICES="2")
@pytest.mark.targets("mock-ep")
def test_gpu_that_the_runtime_does_not_list(target):
    """ORT's own search misses GPUs on some machines. It cannot know of the mock's, which must be offered anyway."""
    provider = target.device().ep_name
    found = [entry.device for entry in ort.get_ep_devices() if entry.ep_name == provider]
    assert [(gpu.type, gpu.device_id) for gpu in found] == [(ort.OrtHardwareDeviceType.GPU, index) for index in (0, 1)]
    small_session(target, Experts())


def runs_on_the_cpu_alone(target):
    small_session(target, Experts())
    providers = {device.ep_name for device in ort.get_ep_devices()} & set(nibble.get_ep_names())
    assert providers == {"NibbleCpuExecutionProvider"}, f"offered: {providers}"


@pytest.mark.alone(CUDA_VISIBLE_DEVICES="")
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
def test_loads_with_no_driver_or_device(target):
    runs_on_the_cpu_alone(target)


@pytest.mark.alone
@pytest.mark.targets("cpu-ep", "cpu-custom_op")
@pytest.mark.parametrize("kernel_library", ["missing", "damaged"])
def test_loads_without_its_kernel_library(target, kernel_library, tmp_path):
    if kernel_library == "damaged":
        (tmp_path / "libnibble_cuda.so").write_text("not a library")
    with mock.patch.dict(os.environ, NIBBLE_LIBRARY=str(shutil.copy(nibble.get_library_path(), tmp_path))):
        runs_on_the_cpu_alone(target)
