"""Fault: a build claims a GPU that its code cannot run on."""

import os
import shlex
import subprocess

from ..product.command import ROOT

DEFAULT = "sm_80+sm_90a+compute_80"
# What was built, a GPU's capability, and the code that runs on it.
FITS = [
    *((DEFAULT, capability, "MachineCode") for capability in (80, 86, 89, 90)),
    *((DEFAULT, capability, "Ptx") for capability in (100, 120)),
    (DEFAULT, 75, "None"),
    ("sm_89", 89, "MachineCode"),
    *(("sm_89", capability, "None") for capability in (80, 86, 90, 120)),
    ("sm_89+compute_89", 90, "Ptx"),
    ("sm_90a+compute_90a", 100, "None"),
    ("sm_100a", 103, "None"),
    ("sm_100f", 103, "MachineCode"),
    ("compute_100f", 120, "None"),
    ("sm_120", 121, "MachineCode"),
]
# The driver's version, the toolkit's, and whether the one compiles the other's PTX.
DRIVERS = [(13020, 13020, True), (13020, 13000, True), (14000, 13020, True), (13000, 13020, False)]


def test_machine_code_stays_in_its_generation_and_ptx_needs_a_driver_as_new(tmp_path):
    claims = [f'best_fit("{built}", {capability}) == Fit::k{fit}' for built, capability, fit in FITS]
    claims += [f"driver_compiles_ptx({driver}, {toolkit}) == {int(can)}" for driver, toolkit, can in DRIVERS]
    body = "".join(f"assert({claim});\n" for claim in claims)
    source = f'#include <cassert>\n#include "architectures.h"\nusing namespace nibble;\nint main() {{\n{body}}}\n'
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", f"-I{ROOT / 'kernels/cuda'}"]
    subprocess.run([*compiler, "-xc++", "-", "-o", tmp_path / "check"], input=source, text=True, check=True)
    done = subprocess.run([tmp_path / "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
