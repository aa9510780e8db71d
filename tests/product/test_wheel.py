"""Packs the libraries that are already built, and uses the wheel from a new environment outside the checkout."""

import re
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from onnxruntime_ep_nibble import get_library_path

from .command import ROOT, assert_refused, nibble, output, program

pytest.importorskip("hatchling")
BUILT = Path(get_library_path()).parent


def build(folder, **variables):
    return program(sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", folder, cwd=ROOT, **variables)


def libraries(wheel):
    return {Path(name).name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output(build(folder, NIBBLE_PREBUILT=BUILT))
    (path,) = folder.iterdir()
    return path


def test_what_the_wheel_holds(wheel):
    assert re.fullmatch(r"onnxruntime_ep_nibble-[\d.]+-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
    assert wheel.stat().st_size < 40e6
    assert libraries(wheel) == {path.name for path in BUILT.glob("lib*nibble*.so")} - {"libnibble_xpu_emulator.so"}
    archive = zipfile.ZipFile(wheel)
    (information,) = {name.split("/")[0] for name in archive.namelist()} - {"onnxruntime_ep_nibble", "nibble_models"}
    licences = {f"{information}/licenses/{name}" for name in ("LICENSE-MIT", "LICENSE-APACHE", "THIRD-PARTY-NOTICES")}
    assert {"onnxruntime_ep_nibble/py.typed", *licences} <= set(archive.namelist())
    requirements = re.findall(r"Requires-Dist: (.*)", archive.read(f"{information}/METADATA").decode())
    assert requirements and all(re.search("extra == '(cli|ray|xpu)'$", line) for line in requirements)


def test_the_installed_wheel(wheel, exported, checkpoint, tmp_path):
    environment = tmp_path / "mon environnement é"

    def installed(name, *arguments):
        return program(environment / "bin" / name, *arguments, cwd=tmp_path, PYTHONPATH=None, NIBBLE_LIBRARY=None)

    def install(*arguments):
        output(
            program(
                sys.executable,
                "-m",
                "pip",
                "--python",
                environment,
                "install",
                "--no-compile",
                *arguments,
                PYTHONPATH=None,
            )
        )

    output(program(sys.executable, "-m", "venv", "--without-pip", environment))
    install("--no-index", wheel)
    found = installed("python", "-c", "import onnxruntime_ep_nibble as nibble; print(nibble.get_library_path())")
    assert output(found).startswith(str(environment))
    assert_refused(installed("nibble", "devices"), 'pip install ".[cli]"')

    install("--constraint", ROOT / "requirements.txt", f"{wheel}[cli]")
    assert wheel.name.split("-")[1] in output(installed("nibble", "--version"))
    output(installed("nibble", "export", checkpoint, "model"))
    flags = ("--prompt=Hi", "--max-new-tokens=20", "--device=cpu")
    assert output(installed("nibble", "run", "model", *flags)) == output(nibble("run", exported, *flags))
    # This error comes from the engine's process, after the front has imported its libraries.
    assert_refused(installed("nibble", "serve", "model", "--port=0", "--device=cpu", "--option=unheard=1"), "unheard")
    assert "Nibble" in output(installed("nibble", "bench", "model", "--peer=nibble", "--tokens=1", "--only=experts"))


@pytest.mark.parametrize(("backends", "count"), [("cpu", 1), ("cuda", 2), ("all", 3)])
def test_a_source_build_packs_the_back_ends_asked_for(tmp_path, backends, count):
    """Cargo is a stand-in, and the target folder holds the kernels of an earlier build."""
    (tmp_path / "release").mkdir()
    for name in ("cuda", "xpu", "xpu_emulator"):
        (tmp_path / f"release/libnibble_{name}.so").touch()
    cargo = tmp_path / "cargo"
    cargo.write_text('#!/bin/sh\n[ "$1" = build ] && : >"$CARGO_TARGET_DIR/release/libonnxruntime_ep_nibble.so"\n')
    cargo.chmod(0o755)
    tools = (f"NIBBLE_{name}" for name in ("CUDA_HOME", "CUTLASS_INCLUDE", "DPCPP_HOME", "SYCL_TLA_INCLUDE", "OCLOC"))
    paths = dict.fromkeys(("PATH", "CARGO_TARGET_DIR", *tools), tmp_path)
    output(build(tmp_path, NIBBLE_BACKENDS=backends, NIBBLE_PREBUILT=None, **paths))
    assert len(libraries(next(tmp_path.glob("*.whl")))) == count


def test_a_folder_without_the_plugin_is_refused(tmp_path):
    assert_refused(build(tmp_path, NIBBLE_PREBUILT=tmp_path), "has no libonnxruntime_ep_nibble.so")


def test_the_extra_has_ranges_around_the_pins_that_are_tested():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cli"]
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, extra):
        assert pins[requirement.name] in requirement.specifier and "==" not in str(requirement), requirement


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs Cargo")
def test_the_notices_name_every_crate_that_is_linked():
    tree = output(program("cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", cwd=ROOT))
    crates = {line.split()[0] for line in tree.splitlines()[1:]}
    assert crates and crates <= set(re.findall(r"[\w-]+", (ROOT / "THIRD-PARTY-NOTICES").read_text()))
