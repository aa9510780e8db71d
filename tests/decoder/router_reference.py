"""`MoEGroupRouter`, in float64."""

import numpy as np


def best(scores, count):
    """A mask of each row's `count` largest; among equals, the first."""
    return np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1) < count


def group_router(logits, biases, top_k, n_group=1, topk_group=1, group_topk=2, router_sentinel=-1e4):
    experts = len(biases)
    sigmoids = 1 / (1 + np.exp(-logits.reshape(-1, experts)))
    scores = sigmoids + biases
    totals = -np.sort(-scores.reshape(-1, n_group, experts // n_group))[..., :group_topk].sum(-1)
    allowed = best(totals, topk_group).repeat(experts // n_group, axis=-1)
    chosen = best(np.where(allowed, scores, -np.inf), top_k)
    output = np.where(chosen, np.log(np.maximum(sigmoids, 1e-20)), router_sentinel)
    return np.where(np.isnan(scores).any(-1, keepdims=True), np.nan, output)
