"""What a load would place on an NVIDIA GPU and on the host. The plugin works that out from the shapes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial

from nibble_models.errors import ModelError

from .._log import FATAL
from .._placement import Placement
from ..engine.adapted import session_settings
from ..engine.budget import for_requests
from ..engine.loading import foresee
from ..engine.placing import cache_tokens, predict
from ..engine.planning import Wishes
from .model import Model


@dataclass(frozen=True)
class Forecast(Placement):
    device: str | None  # None is for any GPU that has `gpu_memory` free.
    cache_tokens: int | None = None  # This and the next two are of a folder.
    batch_tokens: int | None = None
    max_batch: int | None = None


def forecast(model: Model, gpu: str | None, options: Mapping[str, str], wishes: Wishes) -> Forecast | None:
    """As `nibble run` loads a folder, or `nibble.session` a file."""
    if gpu is None and "gpu_memory" not in options:
        return None
    try:
        if model.folder is None:
            settings = session_settings(model.weights_folder, 1, FATAL)
            return Forecast(**asdict(predict(model.proto, gpu or "cpu", options, settings)), device=gpu)
        agreed = foresee(model.folder, gpu or "cpu", options, partial(for_requests, wishes))
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        if "gpu_memory" in options or not (isinstance(error, ModelError) or "onnxruntime" in type(error).__module__):
            raise
        return None  # The report on its nodes will say why it does not load.
    limits, figures = agreed.budget.limits, asdict(replace(agreed.placement, summary=agreed.describe()))
    assert limits is not None
    return Forecast(
        **figures, device=gpu, cache_tokens=cache_tokens(limits), batch_tokens=limits.tokens, max_batch=limits.sequences
    )
