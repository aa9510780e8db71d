"""GroupQueryAttention and PagedAttention in float64, one token at a time, from the operators' schemas."""

import math

import numpy as np

PAGED_INTEGERS = ("block_table", "cumulative_sequence_length", "past_seqlens")


def rows_held(attributes, capacity, length):
    """How many of the latest positions a cache holds, from row 0."""
    if not attributes.get("sliding_window_cache") or length <= capacity:
        return length
    evicted_at_once = capacity - attributes["local_window_size"] + 1
    return length - evicted_at_once * math.ceil((length - capacity) / evicted_at_once)


def _heads(attributes, inputs):
    """Queries, keys and values, each [batch, token, head, element]."""
    counts = [attributes["num_heads"], attributes["kv_num_heads"], attributes["kv_num_heads"]]
    packed = np.concatenate([inputs[name] for name in ("query", "key", "value") if name in inputs], axis=-1)
    return np.split(packed.reshape(*packed.shape[:2], sum(counts), -1), np.cumsum(counts[:2]), axis=2)


def _prepared(attributes, inputs, which, heads, position):
    if f"{which}_norm_weight" in inputs:
        epsilon = attributes.get(f"{which}_norm_epsilon", attributes.get("qk_norm_epsilon", 1e-6))
        heads = heads / np.sqrt(np.mean(heads**2, axis=-1, keepdims=True) + epsilon) * inputs[f"{which}_norm_weight"]
    if not attributes.get("do_rotary"):
        return heads
    turn = inputs["cos_cache"][position] + 1j * inputs["sin_cache"][position]
    pairs = attributes.get("rotary_offset", 0) + np.arange(2 * turn.size)
    real, imaginary = pairs.reshape(-1, 2).T if attributes.get("rotary_interleaved") else pairs.reshape(2, -1)
    turned, heads = (heads[:, real] + 1j * heads[:, imaginary]) * turn, heads.copy()
    heads[:, real], heads[:, imaginary] = turned.real, turned.imag
    return heads


def _attend(attributes, inputs, queries, keys, values):
    """The queries are those of the last row of the keys and the values."""
    window = attributes.get("local_window_size", -1)
    first = max(keys.shape[1] - window, 0) if window > 0 else 0
    keys, values = (rows[:, first:].repeat(len(queries) // len(rows), axis=0) for rows in (keys, values))
    scores = np.einsum("he,hre->hr", queries, keys) * (attributes.get("scale") or queries.shape[-1] ** -0.5)
    if softcap := attributes.get("softcap"):
        scores = softcap * np.tanh(scores / softcap)
    sinks = inputs.get("head_sink", np.full(len(queries), 0 if attributes.get("smooth_softmax") else -np.inf))
    scores = np.column_stack([scores, sinks])
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.einsum("hr,hre->he", weights[:, :-1] / weights.sum(axis=1, keepdims=True), values)


def attention(attributes, inputs):
    """For each sequence: the output of its tokens without the padding, and the rows that its two caches then hold."""
    lengths = inputs["seqlens_k"].ravel() + 1
    inputs = {name: values.astype(np.float64) for name, values in inputs.items()}
    queries, new_keys, new_values = _heads(attributes, inputs)
    none = np.empty((len(lengths), new_keys.shape[2], 0, new_keys.shape[3]))
    past_keys, past_values = inputs.get("past_key", none), inputs.get("past_value", none)
    results = []
    for batch, length in enumerate(lengths):
        past = max(length - queries.shape[1], 0)
        held, kept = (rows_held(attributes, past_keys.shape[2], count) for count in (past, length))
        keys, values, output = past_keys[batch, :, :held], past_values[batch, :, :held], []
        for token, position in enumerate(range(past, length)):
            key = _prepared(attributes, inputs, "k", new_keys[batch, token], position)
            keys = np.concatenate([keys, key[:, None]], axis=1)
            values = np.concatenate([values, new_values[batch, token, :, None]], axis=1)
            query = _prepared(attributes, inputs, "q", queries[batch, token], position)
            output.append(_attend(attributes, inputs, query, keys, values).ravel())
        results.append((np.array(output), keys[:, -kept:], values[:, -kept:]))
    return results


def paged_attention(attributes, inputs):
    """The output as [token, head, element], and the pools as [slot, head, element]. Padding gives zeros."""
    table, cumulative, past_lengths = (inputs[name] for name in PAGED_INTEGERS)
    slots, dtype = inputs.get("slot_mapping"), inputs["query"].dtype
    inputs = {name: values.astype(np.float64) for name, values in inputs.items()}
    is_latent, window = "value_cache" not in inputs, attributes.get("local_window_size", -1)
    parts = {
        name: inputs[name].reshape(1, *inputs[name].shape[-2:]) for name in ("query", "key", "value") if name in inputs
    }
    (queries,), (keys,), (values,) = _heads(attributes, parts | ({"value": parts["key"]} if is_latent else {}))
    pools = [by_slot(attributes, inputs[name]).copy() for name in ("key_cache", "value_cache") if name in inputs]
    blocks = len(inputs["key_cache"])
    size = len(pools[0]) // blocks

    def mapped_slots(sequence, positions):
        pages = table[sequence, positions // size].astype(np.int64)
        return (pages * size + positions % size)[(pages >= 0) & (pages < blocks)]

    tokens = [
        (token, sequence, past + token - cumulative[sequence])
        for sequence, past in enumerate(past_lengths)
        for token in range(*cumulative[sequence : sequence + 2])
    ]
    for token, sequence, position in tokens:
        written = mapped_slots(sequence, np.array([position])) if slots is None else slots[[token]]
        written = written[(written >= 0) & (written < len(pools[0]))]
        pools[0][written] = _prepared(attributes, inputs, "k", keys[token], position).astype(dtype)
        if not is_latent:
            pools[1][written] = values[token]
    output = np.zeros_like(queries)
    for token, sequence, position in tokens:
        seen = mapped_slots(sequence, np.arange(max(position + 1 - window, 0) if window > 0 else 0, position + 1))
        if len(seen):
            query = _prepared(attributes, inputs, "q", queries[token], position)
            output[token] = _attend(attributes, inputs, query, *(pools[at][seen].swapaxes(0, 1) for at in (0, -1)))
    return output[..., : attributes.get("v_head_size") or None], pools


def by_slot(attributes, pool):
    pool = pool.swapaxes(1, 2) if attributes.get("heads_first") else pool
    return pool.reshape(-1, *pool.shape[2:])
