"""Fault: the build runs out of memory, or repeats its work. `build/tests.rs` has the rest, with a fake compiler."""

import os
import shutil
import subprocess
import sys

import pytest

from ..product.command import ROOT

JOBS, MEMORY_BYTES = 2, 8 << 30


def build(checkout):
    """The peak memory of its largest process."""
    command = [sys.executable, "scripts/cargo.py", "build", "--release", "--locked", "--lib", f"--jobs={JOBS}"]
    settings = {"NIBBLE_BACKENDS": "cuda", "CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1", "CARGO_TARGET_DIR": "target"}
    with subprocess.Popen(command, cwd=checkout, env=os.environ | settings) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "the build fails"
    return usage.ru_maxrss << 10


@pytest.mark.large
def test_a_clean_build_fits_a_small_machine_and_rust_edits_compile_no_cuda(tmp_path):
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "target", "dist"))

    def objects():
        return {path: path.stat().st_mtime_ns for path in (checkout / "target/release/nibble-cuda").rglob("*.o")}

    assert JOBS * build(checkout) <= MEMORY_BYTES
    compiled = objects()
    with (checkout / "src/lib.rs").open("a") as source:
        source.write("// An edit.\n")
    build(checkout)
    assert compiled and objects() == compiled
