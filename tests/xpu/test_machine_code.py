"""The real kernels' machine code, and the script that judges it."""

import sys

import pytest

import xpu as toolchain
from xpu_machine_code import read_kernel

from ..product.command import ROOT, output, program
from . import built

SYMBOL = "_ZTSN6nibble6kernel9some_gemmE"
DPAS = "        dpas.8x8 (16|M0)  r10:f  r10:f  r40:hf  r8.0:hf"
LOOP = f"L0:\n(W) mov (1|M0) r1.0:d 0:w\nL16:\n{DPAS}\n(W&f0.0) jmpi L16\nL48:\n(W) send.gtwy (1|M0) null {{EOT}}"


def facts(own=""):
    other = "  - name: Intel_Symbol_Table_Void_Program\n    execution_env:\n      grf_count: 128\n      spill_size: 8\n"
    return f"kernels:\n{other}  - name: {SYMBOL}\n    execution_env:\n      grf_count: 256\n{own}{other}"


def test_a_sound_kernel_has_no_fault():
    kernel = read_kernel(SYMBOL, facts(), LOOP)
    assert (kernel.name, kernel.registers, kernel.dpas, len(kernel.loop)) == ("some_gemm", 256, 1, 2)
    assert kernel.faults() == []


@pytest.mark.parametrize("entry", ["spill_size: 64", "private_size: 64", "usage: private_space\n        size: 64"])
def test_a_spill_is_a_fault(entry):
    assert read_kernel(SYMBOL, facts(f"      {entry}\n"), LOOP).faults() == ["spills 64 bytes"]


@pytest.mark.parametrize(
    "listing",
    [
        LOOP.replace("dpas.8x8", "mad"),
        f"{DPAS}\n{LOOP.replace('dpas.8x8', 'mad')}",
        f"(W) jmpi L32\nL16:\n{DPAS}\n(W) send.gtwy (1|M0) null {{EOT}}\nL32:\n(W) jmpi L16",
    ],
    ids=["none", "before the loop", "under a jump back that is no loop"],
)
def test_dpas_must_be_in_a_loop(listing):
    assert read_kernel(SYMBOL, facts(), listing).faults() == ["has no loop with DPAS"]


def check(*arguments):
    if not toolchain.ocloc(fetch=False):
        pytest.skip("there is no offline compiler, so the library holds only SPIR-V")
    return program(sys.executable, ROOT / "scripts/xpu_machine_code.py", *arguments)


def test_the_built_kernels():
    rows = [line.split() for line in output(check(built("xpu"))).splitlines()[1:]]
    assert {row[0] for row in rows if row[1] == "float_256x256_bf16"} == {"bmg-g21", "pvc"}


def test_missing_machine_code_is_a_fault():
    done = check(built("xpu_emulator"))
    assert done.returncode == 1 and "float_256x256_bf16 has no machine code for pvc" in done.stderr
