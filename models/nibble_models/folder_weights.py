"""Opens the weights of a folder of safetensors, in whichever format they are."""

from contextlib import ExitStack

from .checkpoint import Checkpoint, read_shard
from .config import Config
from .families import Family
from .formats import read_format
from .formats.mlx import Mlx
from .mlx_weights import OTHER_PARTS, MlxWeights, mlx_renames
from .recipes import Choice
from .shards import find_shards
from .weights import CheckpointWeights

# How the names of the tensors end that quantize activations or the cache.
_ACTIVATION_TENSORS = (
    *(f".{x}_{part}" for x in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point", "global_scale")),
    *("activation_scale", ".input_scale_ub", ".kv_scale", ".prob_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)
_ACTIVATIONS_NOTE = "The checkpoint was made to quantize activations or the cache too. The export leaves them as floats"


def open_weights(config: Config, family: Family, layers: int, files: ExitStack, choice: Choice) -> CheckpointWeights:
    """The shards stay open until `files` closes."""
    format = read_format(config)
    shards = [read_shard(path, files) for path in find_shards(config)]
    is_mlx = isinstance(format, Mlx) or any(shard.writer == "mlx" for shard in shards)
    renames = mlx_renames(config) if is_mlx else {}
    checkpoint = Checkpoint((tensor for shard in shards for tensor in shard.tensors), renames | family.renames)
    family.skip_other_parts(checkpoint, layers)
    if is_mlx and family.is_multimodal:
        checkpoint.skip(*OTHER_PARTS)
    weights = (MlxWeights if is_mlx else CheckpointWeights)(checkpoint, format, choice)
    is_stated = config.flag("quantize_activations")  # MLX's key.
    if format and (checkpoint.skip_endings(_ACTIVATION_TENSORS) or format.quantizes_activations or is_stated):
        weights.conversions.note(_ACTIVATIONS_NOTE)
    return weights
