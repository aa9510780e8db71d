"""Installs the tools of the Intel GPU back end. As a program, it sets up the environment of the emulator."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import install

# Intel's compiler with its SYCL runtime, and the OpenCL CPU device that the emulator runs on.
DPCPP_PINS = ["dpcpp_linux-64=2025.3.2", "intel-opencl-rt=2025.3.2"]
# Only Debian's unstable suite has an offline compiler that knows Battlemage, and it keeps no old releases to pin.
OCLOC_PACKAGES = ["intel-ocloc", "libigc2", "libigdfcl2", "libigc2-tools"]
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def is_usable() -> bool:
    """Whether there is a driver, and a compiler too: it is too large to install unasked."""
    has_compiler = os.environ.get("NIBBLE_DPCPP_HOME") or install.is_installed(install.folder_for("dpcpp", DPCPP_PINS))
    return bool(has_compiler) and install.can_load("libze_intel_gpu.so.1")


def dpcpp() -> Path:
    if chosen := os.environ.get("NIBBLE_DPCPP_HOME"):
        return Path(chosen)
    return install.from_conda_forge("dpcpp", "Intel's DPC++ compiler (3.4 GB)", DPCPP_PINS)


def sycl_tla() -> Path:
    pins = install.read_pins(Path(__file__).with_name("requirements-xpu.txt"))
    return install.from_pypi("sycl-tla", "SYCL-TLA", pins) / "cutlass_library/source/include"


def debian_mirror() -> str:
    """The one that this machine's apt uses."""
    if shutil.which("apt-get") and DEBIAN_KEYRING.exists():
        listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
        for address in subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split():
            if address.rstrip("/").endswith("/debian"):
                return address
    raise OSError("this machine has no Debian mirror")


def unpack_ocloc(mirror: str, folder: Path) -> None:
    """Unpacks it with its own C library, apart from the system's packages."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for part in ("lists/partial", "archives/partial", "none"):
            (work / part).mkdir(parents=True)
        (work / "status").touch()
        (work / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} sid main\n")
        paths = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "none", "State::lists": "lists"}
        paths |= {"State::status": "status", "Cache": ".", "Cache::archives": "archives"}
        apt = [
            "apt-get",
            "-qq",
            "-oAPT::Sandbox::User=root",
            *(f"-oDir::{key}={work / to}" for key, to in paths.items()),
        ]
        download = ["install", "-y", "--download-only", "--no-install-recommends", *OCLOC_PACKAGES]
        for step in (["update", "--error-on=any"], download):
            subprocess.run([*apt, *step], check=True, stdout=sys.stderr)
        for package in work.glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "-x", str(package), str(folder)], check=True)
    libraries, program = folder / "usr/lib/x86_64-linux-gnu", max(folder.glob("usr/bin/ocloc-*"))
    command = shlex.join(map(str, [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, program]))
    (folder / "ocloc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "ocloc").chmod(0o755)


def ocloc(*, fetch: bool) -> Path | None:
    """Intel's offline GPU compiler, if it can be had: the user's choice, a new enough one on PATH, or Debian's."""
    if chosen := os.environ.get("NIBBLE_OCLOC"):
        return None if chosen == "none" else Path(chosen)
    found = shutil.which("ocloc")
    if found and subprocess.run([found, "ids", "bmg-g21"], capture_output=True, check=False).returncode == 0:
        return Path(found)
    folder = install.folder_for("ocloc", OCLOC_PACKAGES)
    if fetch and not install.is_installed(folder):
        try:
            mirror = debian_mirror()
            install.once(folder, "Intel's offline GPU compiler", lambda to: unpack_ocloc(mirror, to))
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            print(
                f"Without ocloc, the driver will compile the Intel GPU kernels at first use: {error}", file=sys.stderr
            )
    return folder / "ocloc" if install.is_installed(folder) else None


def prepare_build() -> None:
    """Provides whichever of the tools the user has not chosen."""
    os.environ["NIBBLE_DPCPP_HOME"] = str(dpcpp())
    if not os.environ.get("NIBBLE_SYCL_TLA_INCLUDE"):
        os.environ["NIBBLE_SYCL_TLA_INCLUDE"] = str(sycl_tla())
    os.environ["NIBBLE_OCLOC"] = str(ocloc(fetch=True) or "none")


def emulator_environment() -> dict[str, str]:
    """The CPU device needs the toolchain's C++ library, which must be the one that the process loads first."""
    home = dpcpp()
    libraries = os.pathsep.join(filter(None, [str(home / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
    return {
        "NIBBLE_XPU_EMULATOR": "1",
        "OCL_ICD_VENDORS": str(home / "etc/OpenCL/vendors"),
        "LD_LIBRARY_PATH": libraries,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Puts the emulator in the place of an Intel GPU.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("env", help="print the variables, for a shell's eval")
    run = verbs.add_parser("run", help="run a program with them")
    run.add_argument("program")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    try:
        variables = emulator_environment()
        if given.verb == "run":
            os.execvpe(given.program, [given.program, *given.arguments], os.environ | variables)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: cannot run {getattr(given, 'program', 'anything')} on the emulator: {error}")
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()))


if __name__ == "__main__":
    main()
