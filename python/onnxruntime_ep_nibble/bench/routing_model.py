"""Simulates policies for the GPU's cache of experts, on all layers at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..nodes.reference import Array


@dataclass(frozen=True)
class Outcome:
    misses: Array  # the experts that the CPU computes in each [step][layer]
    exchanges: Array  # likewise
    hit_rate: float


@dataclass(frozen=True)
class Machine:
    """In GB/s. An exchange moves one expert each way at once, while the CPU computes."""

    cpu: float
    bus: float
    shares_memory: bool  # whether what an exchange reads and writes in RAM is taken from the CPU's rate

    def time(self, outcome: Outcome) -> float:
        on_cpu = (outcome.misses + 2 * outcome.exchanges * self.shares_memory) / self.cpu
        return float(np.maximum(on_cpu, outcome.exchanges / self.bus).sum())


MACHINES = {"server": Machine(110, 40, False), "desktop": Machine(60, 20, True)}


@dataclass(frozen=True)
class Policy:
    """Each step may exchange the best expert that missed for the worst on the GPU that is idle."""

    decay: float  # of the counts of routes, for each token
    margin: float  # by which their square roots must differ


FIXED = Policy(0, np.inf)
# With so quick a decay, the latest use outweighs all before it.
LRU = Policy(0.5, -np.inf)
# As src/gpu/offload/cache.rs.
CACHE = Policy(0.98, 2)


def simulate(policy: Policy, logits: Array, top_k: int, gpu_share: float) -> Outcome:
    """`logits` are [step][token][layer][expert]."""
    steps, tokens, layers, experts = logits.shape
    routes = np.zeros(logits.shape, np.int8)
    np.put_along_axis(routes, np.argpartition(-logits.astype(np.float32), top_k)[..., :top_k], 1, axis=-1)
    on_gpu = np.tile(np.arange(experts) >= experts * (1 - gpu_share), (layers, 1))
    scores, each = np.zeros((layers, experts)), np.arange(layers)
    misses, exchanges = np.zeros((2, steps, layers))
    for step, routed in enumerate(routes.sum(axis=1)):
        scores = scores * policy.decay**tokens + routed
        wanted = np.where((routed > 0) & ~on_gpu, np.sqrt(scores), -np.inf)
        idle = np.where((routed == 0) & on_gpu, np.sqrt(scores), np.inf)
        exchanges[step] = pays = wanted.max(axis=1) - idle.min(axis=1) > policy.margin
        on_gpu[each[pays], wanted.argmax(axis=1)[pays]] = True
        on_gpu[each[pays], idle.argmin(axis=1)[pays]] = False
        misses[step] = ((routed > 0) & ~on_gpu).sum(axis=1)
    return Outcome(misses, exchanges, 1 - misses.sum() / routes.any(axis=1).sum())
