"""The recurrent operators in float64, token by token, as their schemas state them."""

import numpy as np


def sigmoid(x):
    return np.exp(-softplus(-x))


def softplus(x):
    return np.logaddexp(x, 0)


def convolution(x, weight, bias=None, past=None, activation=b"none", channels_last=0, **_):
    shape, (channels, _, taps) = x.shape, weight.shape
    if channels_last:
        x, past = (a if a is None else a.reshape(*a.shape[:2], channels).swapaxes(1, 2) for a in (x, past))
    tokens = x.shape[2]
    x = np.concatenate([np.zeros((len(x), channels, taps - 1)) if past is None else past, x], 2)
    y = sum(weight[:, :, tap] * x[:, :, tap : tap + tokens] for tap in range(taps))
    y = y if bias is None else y + bias[:, None]
    y, present = y if activation == b"none" else y * sigmoid(y), x[:, :, tokens:]
    if channels_last:
        return y.swapaxes(1, 2).reshape(shape), present.swapaxes(1, 2).reshape(len(x), taps - 1, *shape[2:])
    return y, present


def _recur(q, k, v, state, decay, beta, scale):
    """Heads are the third of four axes, and the state is key-major."""
    (batch, tokens, heads, value_size), key_size = v.shape, q.shape[-1]
    q, k = (np.repeat(x, heads // x.shape[2], 2) for x in (q, k))
    state, output = np.zeros((batch, heads, key_size, value_size)) if state is None else state, np.empty(v.shape)
    for t in range(tokens):
        state = state if decay is None else state * np.exp(decay[:, t, :, None, None])
        change = v[:, t]
        if beta is not None:
            change = beta[:, t, :, None] * (change - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        output[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state) * (scale or key_size**-0.5)
    return output, state


def _heads(x, size):
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def gated_delta_net(q, k=None, v=None, _=None, decay=None, beta=None, state=None, a_log=None, dt_bias=None, **form):
    if k is None:
        _, heads, value_size, key_size = state.shape
        keys = (q.shape[-1] - heads * value_size) // 2
        q, k, v = map(_heads, np.split(q, [keys, 2 * keys], -1), [key_size, key_size, value_size])
    shape = v.shape
    if v.ndim == 3:
        lead = len(state), len(v) // len(state)
        q, k, v, decay, beta = (x if x is None else x.reshape(*lead, *x.shape[1:]) for x in (q, k, v, decay, beta))
    if form.get("qk_l2_norm"):
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in (q, k))
    if decay is not None and form.get("gate_activation", b"none") != b"none":
        decay = -np.exp(a_log) * softplus(decay + dt_bias)
    if beta is not None and form.get("beta_activation") == b"sigmoid":
        beta = sigmoid(beta)
    output, state = _recur(q, k, v, state if state is None else state.swapaxes(2, 3), decay, beta, form.get("scale"))
    return output.reshape(shape), state.swapaxes(2, 3)


def linear_attention(q, k, v, state=None, decay=None, beta=None, *, q_num_heads, kv_num_heads, scale=0, **_):
    key_size, value_size = q.shape[-1] // q_num_heads, v.shape[-1] // kv_num_heads
    output, state = _recur(_heads(q, key_size), _heads(k, key_size), _heads(v, value_size), state, decay, beta, scale)
    return output.reshape(v.shape), state


def decay_gate(a, dt_bias, decay_scale, b=None):
    return decay_scale * softplus(a + dt_bias), *([] if b is None else [sigmoid(b)])


def gated_norm(x, scale, gate, epsilon=1e-5, activation=b"silu"):
    groups = _heads(x, len(scale))
    normalized = groups / np.sqrt((groups * groups).mean(-1, keepdims=True) + epsilon) * scale
    return (normalized.reshape(x.shape) * sigmoid(gate) * (1 if activation == b"sigmoid" else gate),)


ANSWERS = {
    "CausalConvWithState": convolution,
    "GatedDeltaNet": gated_delta_net,
    "LinearAttention": linear_attention,
    "LinearAttentionGate": decay_gate,
    "GatedRMSNorm": gated_norm,
}
