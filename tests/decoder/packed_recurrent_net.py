"""Graphs of the recurrent operators on packed sequences. The reference runs each sequence alone."""

import numpy as np
import onnx
from onnx import helper

from .recurrent_net import RecurrentNet
from .recurrent_reference import ANSWERS

OWN_DOMAIN = "com.microsoft.experimental"
# Each operator's packed form, the place of its past, and the places of its inputs that go by token.
PACKED = {
    "CausalConvWithState": ("NibblePackedConv", 3, [0]),
    "GatedDeltaNet": ("NibblePackedDeltaNet", 6, [0, 1, 2, 4, 5]),
    "LinearAttention": ("NibblePackedLinearAttention", 3, [0, 1, 2, 4, 5]),
}


def cumulative(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


class PackedNet(RecurrentNet):
    """It is built of the plain operators, and its model has the packed ones. Without `states` those are the standard
    ones, with a state for each sequence."""

    def __init__(self, dtype, lengths, states=None, slots=None, axes=2, **attributes):
        super().__init__(dtype)
        self._axes, self._slots, self._attributes = axes, slots or len(lengths), attributes
        self.bounds = self.given(cumulative(lengths), 0)
        self.states = None if states is None else self.given(np.array(states, np.int32), 0)

    def lead(self, tokens):
        return (1, tokens)[-self._axes :]

    def given(self, values, fixed_axes=None):
        return super().given(values, max(np.ndim(values) - self._axes, 1) if fixed_axes is None else fixed_axes)

    def state(self, _, *shape, **form):
        return super().state(self._slots, *shape, **form)

    def model(self):
        model = onnx.load_from_string(super().model())
        model.opset_import.append(helper.make_opsetid(OWN_DOMAIN, 1))
        for node in (node for node in model.graph.node if node.op_type in PACKED):
            if self.states:
                node.op_type, node.domain = PACKED[node.op_type][0], OWN_DOMAIN
                node.input[:] = [self.bounds, self.states, *node.input]
                node.attribute.extend(helper.make_attribute(*each) for each in self._attributes.items())
            elif node.op_type == "GatedDeltaNet":
                node.input[3] = self.bounds
            else:
                node.op_type = "VarlenCausalConvWithState"
                node.input.insert(2, self.bounds)
                node.attribute.remove(next(each for each in node.attribute if each.name == "channels_last"))
        return model.SerializeToString()

    def _evaluate(self, node, inputs, attributes, values):
        if node.op_type not in PACKED:
            return super()._evaluate(node, inputs, attributes, values)
        _, past, by_token = PACKED[node.op_type]
        is_first = node.op_type == "CausalConvWithState" and not attributes["channels_last"]
        # Between a node's layout and [1, tokens, ...], and what the plain operator takes.
        into = (lambda x: x[None]) if self._axes == 1 else (lambda x: x.swapaxes(1, 2) if is_first else x)
        plain = (lambda x: x.swapaxes(1, 2)) if is_first else (lambda x: x)
        bounds, pool = values[self.bounds], inputs[past]
        states = values[self.states] if self.states else [(index, index) for index in range(len(pool))]
        outputs, present = [], pool.copy()
        for start, end, (source, target) in zip(bounds[:-1], bounds[1:], states, strict=True):
            own = [
                plain(into(x)[:, start:end]) if place in by_token and x is not None else x
                for place, x in enumerate(inputs)
            ]
            own[past] = pool[source][None] if source >= 0 else np.zeros_like(pool[:1])
            output, [state] = ANSWERS[node.op_type](*own, **attributes)
            outputs.append(plain(output))
            if target >= 0:
                present[target] = state
        padding = np.zeros((1, into(inputs[0]).shape[1] - bounds[-1], *outputs[0].shape[2:]))
        output = np.concatenate([*outputs, padding], 1)
        return output[0] if self._axes == 1 else plain(output), present
