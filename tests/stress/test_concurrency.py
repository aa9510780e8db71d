"""Many threads on one session, and many sessions at once. Every result must have the bits of a run made alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F32, Dense, Experts

from ..ops.cases import LEVEL4, Case
from ..ops.checks import NODE_NAME, ORT_ERRORS, Trial, run

THREADS = 12
ROWS = (1, 2, 5, 17, 40, 0)
EXPERTS = Experts(hidden=128, inter=64, experts=16, top_k=4)
CASES = {
    "dense": Case(Dense(n=96, k=1024), ROWS),
    "dense-level4": Case(Dense(n=96, k=1024, dtype=F32), ROWS, options=LEVEL4),
    "experts": Case(EXPERTS, ROWS),
    "unquantized": Case(Experts(hidden=128, inter=64, experts=16, top_k=4, bits=None, dtype=BF16), ROWS),
    # Each run brings other weights, which replace the repacked ones under the other threads.
    "fed-weights": Case(Experts(hidden=64, inter=32, experts=4), ROWS, fed_weights=True),
}
QUIET = {"session.intra_op.allow_spinning": "0"}


def together(work):
    """Calls `work` with a seeded generator on each of the threads, which start at one moment."""
    start = threading.Barrier(THREADS)

    def task(seed):
        start.wait()
        work(np.random.default_rng(seed))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(task, range(THREADS)))


class Job:
    """A case that has been checked against the reference, with the bits that it then gave."""

    def __init__(self, target, case):
        self.target, self.trial = target, Trial(case)
        self.trial.check(target)
        session = self.open()
        self.bits = [run(target, session, self.trial.node, feeds).tobytes() for feeds in self.trial.runs]

    def open(self):
        return self.target.session(self.trial.model, self.trial.case.options, config=QUIET, log_level=4)

    def repeat(self, session, rng):
        index = rng.integers(len(self.bits))
        found = run(self.target, session, self.trial.node, self.trial.runs[index])
        assert found.tobytes() == self.bits[index], f"the result for {len(found)} rows has changed"


def rounds(target):
    return 40 if target.backend in ("cpu", "cuda") else 4


@pytest.mark.parametrize("case", CASES)
def test_threads_share_a_session(target, case):
    job = Job(target, CASES[case])
    session = job.open()
    together(lambda rng: [job.repeat(session, rng) for _ in range(rounds(target))])


def test_a_failing_run_disturbs_no_other(target):
    job = Job(target, CASES["experts"])
    session, runs = job.open(), job.trial.runs

    def work(rng):
        for _ in range(rounds(target)):
            with pytest.raises(ORT_ERRORS, match=f"{NODE_NAME}.*router_probs"):
                run(target, session, job.trial.node, runs[2] | {"router_probs": runs[1]["router_probs"]})
            job.repeat(session, rng)

    together(work)


def test_sessions_open_run_and_close_at_once(target):
    """On a GPU they share a pool, a stream and scratch, and the last to close gives the pool's memory back."""
    jobs = [Job(target, case) for case in CASES.values()]

    def work(rng):
        held = []
        for _ in range(rounds(target) // 2):
            job = jobs[rng.integers(len(jobs))]
            held.append((job, job.open()))
            for job, session in held:
                job.repeat(session, rng)
            held = [pair for pair in held if rng.random() < 0.6]

    together(work)
