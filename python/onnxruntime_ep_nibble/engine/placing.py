"""Agrees with the CUDA provider, from a graph's shapes alone, on what goes where."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from onnx import ModelProto, TensorProto, helper
from onnxruntime import SessionOptions

from nibble_models.errors import ModelError, PromptError

from .. import _open
from .._log import FATAL
from .._messages import cause_of
from .._placement import QUIET, Placement, is_forced, last_placement
from .adapted import Adapted
from .budget import Budget, Planner, Room
from .costs import Costs
from .planning import Limits
from .runner import BLOCK_SIZE
from .tables import shorten_tables, with_blank_tables

_ENDLESS = 1 << 50  # A reserve for which all weights leave the GPU that can.
_STOPPED = "placement_only has stopped"  # In the error with which a prediction ends.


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
        sizes = f"cache_tokens={cache_tokens(limits)}, batch_tokens={limits.tokens}, max_batch={limits.sequences}"
        return f"{summary} ({sizes})"


def cache_tokens(limits: Limits) -> int:
    """One block is for copies."""
    return (limits.pools[0].limit - 1) * BLOCK_SIZE


def agree(graph: Adapted, planner: Planner, is_exact: bool = False) -> Agreement:
    """Gives `graph` the options and the rotary tables with which it loads as agreed.

    Unless `is_exact`, a placement that the reserve does not change may lack that among its figures.
    """
    given = graph.options

    @cache
    def placed(reserve: int) -> Placement:
        return predict(graph.model, graph.device, {"gpu_reserve": f"{reserve}B"} | given, graph.settings(1))

    def room(placement: Placement, size: int) -> Room:
        return Room(size, Costs.of(graph.model.graph, graph.folder, graph.packing, placement))

    bare = placed(0)
    is_whole = not bare.uses_host or is_forced(given) or "gpu_reserve" in given
    whole = room(bare, bare.spare_bytes if is_whole else -bare.host_expert_bytes - bare.host_table_bytes)
    budget = planner(whole, lambda: room(placed(_ENDLESS), placed(_ENDLESS).spare_bytes))
    reserve = budget.reserve
    if "gpu_reserve" in given:
        refusal = f"gpu_reserve leaves {whole.size} bytes, and the caches and a step need {reserve}"
        placement = replace(bare, refusal=bare.refusal or refusal) if reserve > whole.size else bare
    else:
        if reserve > whole.size and budget.limits and graph.packing:
            shorten_tables(graph.model.graph, budget.limits.length)
        placement = placed(reserve) if is_exact or reserve > whole.size else bare
        # A budget may count on the smaller working memory of split layers. Then there must be some.
        while 0 <= placement.spare_bytes - reserve < placement.work_bytes - budget.costs.work_bytes:
            placement = placed(reserve := placement.spare_bytes + 1)
    graph.options = QUIET | {"gpu_reserve": f"{reserve}B"} | given
    return Agreement(placement, budget)


def predict(model: ModelProto, device: str, options: Mapping[str, str], settings: SessionOptions) -> Placement:
    """It reads no weight. The CPU's provider answers for a GPU that has `gpu_memory` free."""
    settings.log_severity_level = FATAL
    try:
        _open(
            with_blank_tables(model).SerializeToString(), device, {**options, **QUIET, "placement_only": "1"}, settings
        )
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        placement = last_placement()
        if placement and (placement.refusal or _STOPPED) in str(error):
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
