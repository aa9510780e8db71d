"""llama.cpp with experts on the CPU, as the peer of `nibble bench-offload`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .figures import Row
from .gpu_watch import GpuWatch
from .llama import run_llama_bench
from .offload import Trial


@dataclass(frozen=True)
class Peer:
    llama_bench: Path
    gguf: Path
    decode: Sequence[str]  # Each is the flags of one run.
    prefill: Sequence[str]

    def measure(self, trial: Trial) -> Iterator[Row]:
        """It decodes after the shortest prompt, and reads the longest. Its cache always has room for that one."""
        shortest, longest = min(trial.contexts), max(trial.contexts)
        environment = os.environ | {"LLAMA_ARG_CTX_SIZE": str(longest)}
        runs = [("decode", shortest, f"-p 0 -n {trial.new_tokens} -d {shortest}", flags) for flags in self.decode]
        runs += [("prefill", longest, f"-p {longest} -n 0", flags) for flags in self.prefill]
        for step, context, work, flags in runs:
            arguments: list[str | Path] = ["-m", self.gguf, *shlex.split(f"-r {trial.repeats} {work} {flags}")]
            with GpuWatch() as watch, watch.slowed():
                tests = run_llama_bench(self.llama_bench, arguments, environment)
            samples = max((test["samples_ts"] for test in tests), key=max)
            yield {"step": step, "context": context, "samples": samples, "flags": flags, "peak_gpu_bytes": watch.peak}
