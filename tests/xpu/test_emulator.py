"""The emulator itself: it must model the hardware, and refuse what the hardware forbids."""

import xpu as toolchain

from ..product.command import output, program
from . import HERE, KERNELS, compile_against_emulator, emulator_environment

# Where rows start in bytes, their stride in f16 elements, and what the emulator then says.
ACCESSES = [
    (0, 64, "legal"),
    (32, 64, "the base address must be a multiple of 64 bytes"),
    (0, 24, "the width must be from 64"),
    (0, 65, "the width must be a multiple of 4 bytes"),
    (0, 68, "the pitch must be a multiple of 16 bytes"),
    (64, 32, "legal"),
]


def test_an_illegal_access_names_its_rule(tmp_path):
    surface = compile_against_emulator("surface.cc", tmp_path / "surface")
    numbers = (number for *access, _ in ACCESSES for number in access)
    lines = output(program(surface, *numbers, **emulator_environment())).splitlines()
    for line, (*_, rule) in zip(lines, ACCESSES, strict=True):
        assert line == rule if rule == "legal" else rule in line and "forbid" in line


def test_atoms_have_the_layouts_that_sycl_tla_states(tmp_path):
    environment = emulator_environment()
    flags = ["-fsycl", "-std=c++17", "-O1", "-DCUTLASS_ENABLE_SYCL", "-DSYCL_INTEL_TARGET", "-w"]
    folders = [f"-I{folder}" for folder in (KERNELS / "xpu/emulator", KERNELS / "xpu", toolchain.sycl_tla())]
    output(program(toolchain.dpcpp() / "bin/icpx", *flags, *folders, HERE / "layouts.cpp", "-o", tmp_path / "layouts"))
    done = program(tmp_path / "layouts", **environment)
    assert (done.returncode, done.stdout.count(": 0 wrong")) == (0, 9), done.stdout + done.stderr
