"""Proves that a graph treats each token on its own, outside the nodes that carry state. Only then may it be packed.

It follows the token axis through every tensor. A node that it has no rule for fails the proof.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest

from onnx import GraphProto, NodeProto

from .links import Links, attributes, reads

# An axis is of a known size, of one that does not follow the tokens (None), or TOKENS. Along that one, each token has
# the same number of neighbouring entries, and they depend on no other token.
TOKENS = "tokens"
Shape = list[int | str | None]

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Clip"),
    *("Relu", "Sigmoid", "Softplus", "Tanh", "Gelu", "FastGelu", "QuickGelu", "BiasGelu", "GatedAdd"),
    *("Cast", "Identity", "Where"),
}
# They work on rows, which are the last axis. Their other inputs are weights, or have as many rows.
_ROWWISE = {
    *("MatMulNBits", "QMoE", "MoE", "GatedRMSNorm", "LinearAttentionGate"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
# With their default axis. They work along it, or from it on.
_ALONG = {
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("Softmax", "LpNormalization", "TopK"), -1),
    **dict.fromkeys(("GatherElements", "ScatterElements"), 0),
}
_KEEP_CONSTANT_SHAPES = ("Cast", "Identity", "DequantizeLinear")


class UnpackableError(Exception):
    """The reason why a graph's sequences must run one by one."""


class _UnprovenError(Exception):
    pass


def require_independence(
    graph: GraphProto, inputs: dict[str, Shape], carriers: Callable[[NodeProto], Collection[str] | None], result: str
) -> None:
    """`inputs` has those with an entry for each token. `carriers` gives what a node with state reads of that kind."""
    proof = _Proof(graph, inputs)
    for node in graph.node:
        try:
            proof.add(node, carriers(node))
        except (_UnprovenError, LookupError, ValueError):  # The last two are of a malformed node.
            raise UnpackableError(
                f"the {node.op_type} node {node.name!r} is not known to treat each token on its own"
            ) from None
    if not _has_rows(shape := proof.shapes.get(result, [])) or shape[-2] != TOKENS:
        raise UnpackableError(f"{result} is not known to have a row for each token")


def _require(condition: object) -> None:
    if not condition:
        raise _UnprovenError


def _is_in_order(shape: Shape) -> bool:
    """Whether the tokens follow one another in memory."""
    return shape.count(TOKENS) == 1 and all(size == 1 for size in shape[: shape.index(TOKENS)])


def _has_rows(shape: Shape) -> bool:
    return _is_in_order(shape) and shape[-1] != TOKENS


class _Proof:
    def __init__(self, graph: GraphProto, inputs: dict[str, Shape]) -> None:
        self._links, self.shapes = Links(graph), dict(inputs)
        self._fixed = {"", *self._links.constants}
        self._lists: dict[str, Shape] = {}  # The tensors whose values are such a shape, or part of one.

    def add(self, node: NodeProto, carried: Collection[str] | None) -> None:
        if carried is not None:
            varying = [name for name in carried if name not in self._fixed]
            shapes = [self.shapes[name] for name in varying]
            self.shapes[node.output[0]] = [size if size in (1, TOKENS) else None for size in shapes[0]]
        elif self._fixed.issuperset(reads(node)):
            self._fixed.update(node.output)
        elif node.op_type == "Shape" or (node.op_type in ("Slice", "Concat") and self._lists.keys() & {*node.input}):
            self._lists[node.output[0]] = self._new_list(node)
        else:
            _require(node.domain in ("", "ai.onnx", "com.microsoft"))
            shape = self._result(node)
            _require(shape.count(TOKENS) == 1)
            self.shapes |= dict.fromkeys(filter(None, node.output), shape)

    def _result(self, node: NodeProto) -> Shape:
        """Of each of its outputs."""
        op, stated = node.op_type, attributes(node)
        if op == "ConstantOfShape":
            return self._lists[node.input[0]]
        if op == "Reshape":
            _require(not stated.get("allowzero"))
            return _reshaped(self.shapes[node.input[0]], self._list(node.input[1]))
        varying = [self.shapes[name] for name in node.input if name not in self._fixed]
        if op in _ELEMENTWISE:
            return _broadcast([self.shapes.get(name) or self._constant(name) for name in node.input if name])
        if op in ("Gather", "GatherBlockQuantized"):
            _require(node.input[0] in self._fixed and len(varying) == 1)
            _require(stated.get("axis", 0) == stated.get("gather_axis", 0) == 0)
            return [*self.shapes[node.input[1]], *self._constant(node.input[0])[1:]]
        first = self.shapes[node.input[0]]
        if op in _ROWWISE or op == "MoEGroupRouter":
            _require(all(map(_has_rows, varying)))
            return [TOKENS, None] if op == "MoEGroupRouter" else [*first[:-1], None]
        if op in _ALONG or op in ("Split", "Concat"):
            axis, tokens = stated.get("axis", _ALONG.get(op, 0)) % len(first), first.index(TOKENS)
            _require(axis > tokens if op in _ALONG else axis != tokens)
            _require(all(len(each) == len(first) and each[tokens] == TOKENS for each in varying))
            return [None if place == axis else size for place, size in enumerate(first)]
        if op in ("RotaryEmbedding", "MRotaryEmbedding"):
            _require(node.domain == "com.microsoft" and len(varying) == 2 and first[-2] == TOKENS)
            _require(self.shapes[node.input[1]][-2:] == [1, TOKENS])
            return first
        _require(len(varying) == 1)
        return self._of_one_tensor(node, first)

    def _of_one_tensor(self, node: NodeProto, shape: Shape) -> Shape:
        op, stated = node.op_type, attributes(node)
        if op == "MatMul":
            _require(shape[-1] != TOKENS and len(self._constant(node.input[1])) == 2)
            return [*shape[:-1], None]
        if op == "Einsum":
            operands, result = stated["equation"].decode().replace(" ", "").split("->")
            own, *others = operands.split(",")
            letter = own[shape.index(TOKENS)]
            _require(len(own) == len(shape) and own.count(letter) == 1 and letter not in "".join(others) + ".")
            sizes = {each: size for each, size in zip(own, shape, strict=True) if each not in "".join(others)}
            return [sizes.get(each) for each in result]
        if op == "Transpose":
            return [shape[axis] for axis in stated["perm"]]
        _require(op in ("Unsqueeze", "Squeeze", "ReduceSum", "ReduceMean"))
        axes = stated.get("axes") or self._links.integers(node.input[1])
        rank = len(shape) + len(axes) * (op == "Unsqueeze")
        chosen, rest = {axis % rank for axis in axes}, iter(shape)
        _require(chosen)
        if op == "Unsqueeze":
            return [1 if axis in chosen else next(rest) for axis in range(rank)]
        if op != "Squeeze" and stated.get("keepdims", 1):
            return [1 if axis in chosen else size for axis, size in enumerate(shape)]
        return [size for axis, size in enumerate(shape) if axis not in chosen]

    def _new_list(self, node: NodeProto) -> Shape:
        if node.op_type == "Shape":
            stated = attributes(node)
            return self.shapes[node.input[0]][stated.get("start") : stated.get("end")]
        if node.op_type == "Concat":
            return [size for name in node.input for size in self._list(name)]
        [start], [end] = map(self._links.integers, node.input[1:])
        return self._lists[node.input[0]][start:end]

    def _list(self, name: str) -> Shape:
        found = self._lists.get(name) or list(self._links.integers(name))
        _require(found)
        return found

    def _constant(self, name: str) -> Shape:
        """Its shape."""
        _require(name in self._fixed)
        if name in self._links.constants:
            return list(self._links.constants[name].dims)
        maker = self._links.makers[name]
        if maker.op_type == "Reshape":
            return [size if size != -1 and size else None for size in self._list(maker.input[1])]
        if maker.op_type == "Transpose":
            return [None] * len(self._constant(maker.input[0]))
        _require(maker.op_type in _KEEP_CONSTANT_SHAPES)
        return self._constant(maker.input[0])


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    result: Shape = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(sizes) - {1}
        _require(TOKENS not in others or len(others) == 1)
        result.insert(0, 1 if not others else others.pop() if len(others) == 1 else None)
    return result


def _reshaped(shape: Shape, target: Shape) -> Shape:
    """A graph must also take a single token. So if the tokens stay in order, no row can span two."""
    result = [shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    open_size = None if TOKENS in result else TOKENS
    result = [open_size if size == -1 else size for size in result]
    _require(_is_in_order(shape) and _is_in_order(result))
    return result
