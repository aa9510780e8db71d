"""Reads the Intel GPU kernels' machine code. Fails if any kernel spills, or a GEMM's main loop has no DPAS."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xpu

# A kernel's name is that of a class in nibble::, or for a GEMM in nibble::kernel::.
SYMBOL = re.compile(r"_ZTSN6nibble(6kernel)?\d+([A-Za-z]\w*)E\b")


@dataclass(frozen=True)
class Kernel:
    name: str
    is_gemm: bool
    registers: int
    spilled_bytes: int
    loop: list[str]

    @property
    def dpas(self) -> int:
        return count_dpas(self.loop)

    def faults(self) -> list[str]:
        found = {f"spills {self.spilled_bytes} bytes": self.spilled_bytes > 0}
        found["has no loop with DPAS"] = self.is_gemm and not self.dpas
        return [fault for fault, is_there in found.items() if is_there]


def count_dpas(instructions: list[str]) -> int:
    return sum(bool(re.search(r"\bdpas\.", instruction)) for instruction in instructions)


def basic_blocks(listing: str) -> tuple[list[list[str]], list[set[int]]]:
    """Each block's instructions, and the blocks that may follow it."""
    blocks: list[list[str]] = [[]]
    starts = {}
    for line in filter(None, (line.partition("//")[0].strip() for line in listing.splitlines())):
        if line.endswith(":"):
            starts[line[:-1]] = len(blocks)
        else:
            blocks[-1].append(line)
        if re.search(r"\bL\d+\b|\bEOT\b", line):
            blocks.append([])
    following = []
    for index, block in enumerate(blocks):
        last = block[-1] if block else ""
        falls_through = index + 1 < len(blocks) and not re.search(r"^(\(W\))?\s*jmpi|\bEOT\b", last)
        following.append(
            {starts[label] for label in re.findall(r"\bL\d+\b", last)} | ({index + 1} if falls_through else set())
        )
    return blocks, following


def main_loop(listing: str) -> list[str]:
    """Of the loops that hold a DPAS, the instructions of the one that holds the most."""
    blocks, following = basic_blocks(listing)

    def reached(start: int) -> set[int]:
        seen: set[int] = set()
        fresh = following[start]
        while fresh:
            seen |= fresh
            fresh = {after for block in fresh for after in following[block]} - seen
        return seen

    loops = []
    for start in (index for index, block in enumerate(blocks) if count_dpas(block)):
        loops.append([line for index in sorted(reached(start)) if start in reached(index) for line in blocks[index]])
    return max(loops, key=count_dpas, default=[])


def read_kernel(symbol: str, facts: str, listing: str) -> Kernel:
    """`facts` is a binary's .ze_info, which describes other entries too."""
    own = facts.partition(f" {symbol}\n")[2].partition("\n  - name:")[0]
    name, registers = SYMBOL.match(symbol), re.search(r"grf_count:\s+(\d+)", own)
    if not name or not registers:
        raise ValueError(f"the binary does not describe {symbol}")
    # An array that the compiler could not keep in registers is in private memory, which is no better.
    sizes = re.findall(r"\b(?:spill_size|private_size|usage:\s+\w+_space\s+size):\s+(\d+)", own)
    return Kernel(name[2], bool(name[1]), int(registers[1]), max(map(int, sizes), default=0), main_loop(listing))


def run(*command: str | Path, folder: Path | None = None) -> bytes:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


def kernels_for(device: str, images: list[Path], ocloc: Path, *, is_alone: bool) -> Iterator[Kernel]:
    """An image holds one kernel: as SPIR-V, as an archive with a member per device, or as a lone device's binary."""
    member = "64." + run(ocloc, "ids", device).split()[-1].decode()
    for image in images:
        binary, dump, content = Path(f"{image}.{device}"), Path(f"{image}.{device}.text"), image.read_bytes()
        if content.startswith(b"!<arch>") and member in run("ar", "t", image).decode().split():
            content = run("ar", "p", image, member)
        elif not (is_alone and content.startswith(b"\x7fELF")):
            continue
        binary.write_bytes(content)
        run(ocloc, "disasm", "-file", binary, "-dump", dump, "-device", device)
        for listing in dump.glob(".text._ZTSN6nibble*.asm"):
            symbol = listing.stem.removeprefix(".text.")
            yield read_kernel(symbol, (dump / ".ze_info").read_text(), listing.read_text())


def check(library: Path, devices: list[str], ocloc: Path) -> Iterator[str]:
    """Prints a table, and yields the faults."""
    names = {name for _, name in SYMBOL.findall(library.read_bytes().decode("latin-1"))}
    if not names:
        yield f"{library} holds no kernel"
    print(f"{'Device':8} {'Kernel':26} Registers  Spill  DPAS  In the main loop")
    with tempfile.TemporaryDirectory() as folder:
        run(xpu.dpcpp() / "bin/compiler/clang-offload-extract", "--stem=image", library.resolve(), folder=Path(folder))
        images = list(Path(folder).iterdir())
        for device in devices:
            kernels = {kernel.name: kernel for kernel in kernels_for(device, images, ocloc, is_alone=len(devices) == 1)}
            yield from (f"{name} has no machine code for {device}" for name in sorted(names - kernels.keys()))
            for name, kernel in sorted(kernels.items()):
                counts = f"{kernel.registers:9} {kernel.spilled_bytes:6} {kernel.dpas:5} {len(kernel.loop):17}"
                print(f"{device:8} {name:26} {counts}")
                yield from (f"{name} on {device} {fault}" for fault in kernel.faults())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path, default="target/release/libnibble_xpu.so")
    parser.add_argument("--devices", default="bmg-g21,pvc", help="as ocloc names them")
    given = parser.parse_args()
    if not (ocloc := xpu.ocloc(fetch=True)):
        sys.exit("error: this needs an ocloc that knows Battlemage: put one on PATH, or set NIBBLE_OCLOC")
    try:
        faults = list(check(given.library, given.devices.split(","), ocloc))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        faults = [f"cannot read {given.library}: {error}"]
    if faults:
        sys.exit("\n".join(f"error: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
