"""Times MatMulNBits and QMoE. Prints a JSON row per figure, then a table on standard error."""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from tests.ops.runtime import UnavailableError

from . import contest, table, workloads


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("backend", choices=["cuda", "cpu"])
    parser.add_argument(
        "--routes",
        nargs="+",
        choices=["ep", "custom_op", "ort"],
        help="our provider, our custom ops, ONNX Runtime's own kernels. On CUDA the last two need onnxruntime-gpu and "
        "use its CUDA graphs (default: ep on CUDA; ep and ort on the CPU)",
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the workloads whose names match")
    parser.add_argument("--rows", nargs="+", type=int, metavar="N", help="row counts, in place of each workload's own")
    forcing = parser.add_mutually_exclusive_group()
    forcing.add_argument("--variant", help="force this kernel variant")
    forcing.add_argument("--sweep", action="store_true", help="also time each variant, all on fewer layers")
    parser.add_argument("--tiny", action="store_true", help="shrink the workloads, to check that the benchmark runs")
    return parser


def _select(arguments: argparse.Namespace) -> list[workloads.Workload]:
    listed = workloads.GPU if arguments.backend == "cuda" else workloads.CPU
    chosen = [workload for workload in listed if re.search(arguments.only, workload.name)]
    if not chosen:
        sys.exit(f"no workload matches {arguments.only!r}: {', '.join(workload.name for workload in listed)}")
    if arguments.tiny:
        chosen = list(map(workloads.tiny, chosen))
    if arguments.rows:
        if min(arguments.rows) < 1:
            sys.exit("--rows must be at least 1")
        chosen = [replace(workload, rows=tuple(dict.fromkeys(arguments.rows))) for workload in chosen]
    return [workload.shortened() for workload in chosen] if arguments.sweep else chosen


def _run_all(rules: contest.Contest, pending: list[workloads.Workload]) -> contest.Results:
    """In a child process that is replaced after a failure, since a fault leaves a CUDA context unusable."""
    total = contest.Results()
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            earlier_failures = total.failures
            while pending and total.failures == earlier_failures:
                workload = pending.pop(0)
                try:
                    results = child.submit(contest.run, rules, workload).result()
                except (UnavailableError, FileNotFoundError) as error:
                    sys.exit(str(error))
                except Exception as error:
                    total.fail(workload.name, error)
                else:
                    total.rows += results.rows
                    total.failures += results.failures
    return total


def main() -> int:
    arguments = _parser().parse_args()
    on_gpu = arguments.backend == "cuda"
    routes = arguments.routes or (["ep"] if on_gpu else ["ep", "ort"])
    rules = contest.Contest(arguments.backend, tuple(routes), arguments.variant, arguments.sweep)
    results = _run_all(rules, _select(arguments))
    print(table.render(results.rows, with_floor=on_gpu), file=sys.stderr)
    if results.failures:
        print(f"{results.failures} failed", file=sys.stderr)
    return int(results.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
