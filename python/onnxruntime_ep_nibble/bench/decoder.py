"""`nibble bench --decoder`: each peer on one graph, in a process of its own, so that the next finds the GPU empty."""

from __future__ import annotations

import json
import multiprocessing
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnxruntime as ort

from .._runtime import ORT_CUDA, Target
from .contest import choose_peers
from .decoder_graph import GPT_OSS_20B, TINY, write_decoder
from .decoder_steps import Contender, Plan, Step, measure

# By the names that --peer takes.
CONTENDERS = {
    "nibble": Contender("nibble", "ep", {}),
    "nibble-custom-op": Contender("nibble-custom-op", "custom_op", {}),
    "ort": Contender("ort-cuda", "ort", {}),
    "ort-packed": Contender("ort-cuda-fpa_intb", "ort", {"ep.cuda.fpa_intb_gemm": "1"}),
}
_STEPS = (Step(1, 1, 512, 1024), Step(16, 1, 512, 1024), Step(1, 2048, 2048, 2048))
_TINY_STEPS = (Step(1, 1, 8, 16), Step(3, 1, 8, 16), Step(1, 12, 12, 12))


def write_plan(folder: Path, tiny: bool, decode_steps: int | None) -> Plan:
    sizes, steps, usual = (TINY, _TINY_STEPS, 40) if tiny else (GPT_OSS_20B, _STEPS, 10_000)
    model, weight_bytes = write_decoder(sizes, folder)
    return Plan(model, sizes, weight_bytes, steps, decode_steps or usual)


def compare(asked: Sequence[str], options: Mapping[str, str], tiny: bool, decode_steps: int | None) -> None:
    """Prints rows of JSON as they are measured. `options` are for our provider."""
    if others := [peer for peer in asked if peer not in CONTENDERS]:
        raise ValueError(f"{others[0]} cannot run a whole decoder: choose from {', '.join(CONTENDERS)}")
    _report(f"Device: {Target('cuda', 'ep').device().ep_metadata['name']}; ONNX Runtime {ort.__version__}")
    if not asked and ORT_CUDA not in ort.get_available_providers():
        _report("Skipped all but nibble: onnxruntime-gpu is not installed")
        asked = ["nibble"]
    peers, failed = choose_peers("cuda", asked or list(CONTENDERS)), []
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        plan = write_plan(Path(folder), tiny, decode_steps)
        for peer in peers:
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                    child.submit(_print_rows, plan, CONTENDERS[peer], options if peer == "nibble" else {}).result()
            except RuntimeError as error:  # A child's death is one too.
                ours = peer.startswith("nibble")
                _report(f"{'FAILED' if ours else 'Skipped'} {peer}: {error}")
                failed += [peer] * ours
    if failed:
        raise RuntimeError(f"the decoder failed on {' and '.join(failed)}")


def _print_rows(plan: Plan, contender: Contender, options: Mapping[str, str]) -> None:
    try:
        for row in measure(plan, contender, options):
            print(json.dumps(row), flush=True)
    except Exception as error:  # ONNX Runtime's exceptions do not pickle.
        raise RuntimeError(" ".join(str(error).split())) from None


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
