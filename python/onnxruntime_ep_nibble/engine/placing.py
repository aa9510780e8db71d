"""Agrees with the CUDA provider, from a graph's shapes alone, on what goes where."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto, TensorProto, helper
from onnxruntime import SessionOptions

from nibble_models.errors import ModelError, PromptError

from .. import _open
from .._messages import cause_of
from .._placement import QUIET, Placement, is_forced, last_placement
from .adapted import Adapted
from .budget import Budget, Planner, Room
from .costs import Costs
from .planning import Limits
from .rotary import shorten_tables
from .runner import BLOCK_SIZE


class RefusedError(ModelError):
    """The model does not fit."""


class Agreement(NamedTuple):
    placement: Placement
    budget: Budget

    @property
    def tight_limits(self) -> Limits | None:
        return self.budget.limits if self.budget.is_tight else None

    def describe(self) -> str:
        summary, limits = self.placement.summary, self.tight_limits
        if limits is None:
            return summary
        step = f"a step has up to {limits.tokens}, of {limits.sequences} request{'s' * (limits.sequences > 1)}"
        return f"{summary.rstrip('.')}. The caches hold {cache_tokens(limits)} tokens, and {step}."


def cache_tokens(limits: Limits) -> int:
    """One block is for copies."""
    return (limits.pools[0].limit - 1) * BLOCK_SIZE


def agree(graph: Adapted, planner: Planner, is_exact: bool = False) -> Agreement:
    """Gives `graph` the options and the rotary tables with which it loads as agreed.

    Unless `is_exact`, a placement that the reserve does not change may lack that among its figures.
    """

    def placed(options: Mapping[str, str]) -> Placement:
        return predict(graph.model, graph.device, options, graph.settings(1))

    bare = placed({"gpu_reserve": "0B"} | graph.options)
    room = _room(bare, is_settled=is_forced(graph.options) or "gpu_reserve" in graph.options)
    budget = planner(Costs.of(graph.model.graph, graph.folder, graph.packing, bare), room)
    if "gpu_reserve" in graph.options and budget.reserve > room.most and not bare.refusal:
        refusal = f"gpu_reserve leaves {room.most} bytes, and the caches and a step need {budget.reserve}"
        return Agreement(replace(bare, refusal=refusal), budget)
    graph.options = QUIET | {"gpu_reserve": f"{budget.reserve}B"} | graph.options
    moves_weights = budget.reserve > room.whole
    if moves_weights and budget.limits and graph.packing:
        shorten_tables(graph.model.graph, budget.limits.length)
    return Agreement(placed(graph.options) if moves_weights or is_exact else bare, budget)


def _room(bare: Placement, is_settled: bool) -> Room:
    if is_settled:
        return Room(bare.spare_bytes, bare.spare_bytes)
    weights = bare.dense_bytes + bare.host_table_bytes + bare.gpu_expert_bytes + bare.host_expert_bytes
    whole = bare.gpu_bytes - bare.overhead_bytes - weights
    return Room(whole, max(bare.gpu_bytes - bare.needed_bytes, whole))


def predict(model: ModelProto, device: str, options: Mapping[str, str], settings: SessionOptions) -> Placement:
    """It reads no weight. The CPU's provider answers for a GPU that has `gpu_memory` free."""
    try:
        _open(model.SerializeToString(), device, {**options, **QUIET, "placement_only": "1"}, settings)
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        placement = last_placement()
        if placement and (placement.refusal or "placement_only" in str(error)):
            return placement
        raise
    raise ModelError("the provider has placed no node of this model")


def require_size(text: str) -> None:
    """Has the plugin read a value of `gpu_memory`, so that a wrong one does not wait for an export."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "nothing", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    settings = SessionOptions()
    settings.intra_op_num_threads = 1
    try:
        _open(model.SerializeToString(), "cpu", {"gpu_memory": text}, settings)
    except Exception as error:
        if "gpu_memory" not in str(error):
            raise
        raise PromptError(cause_of(error)) from None
