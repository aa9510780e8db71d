"""Which files hold a checkpoint's weights. A folder and the hub are asked in the same way."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .config import Config
from .errors import ModelError
from .files import require_inside
from .quantizer_settings import QUANTIZER_FILES

_SINGLE, _INDEX = ".safetensors", ".safetensors.index.json"


def find_shards(config: Config, fetch: Callable[[Sequence[str]], Path] | None = None) -> list[Path]:
    """`fetch` downloads those of the named files that exist, and returns their folder."""

    def find(names: Sequence[str]) -> list[Path]:
        folder = fetch(names) if fetch else config.path.parent
        return [folder / name for name in names]

    names = [require_inside(name, config.path) for name in _candidates(config)]
    for name in names:
        (path,) = find([name])
        if path.exists() and name.endswith(_INDEX):
            shards = {str(shard) for shard in Config.read(path).section("weight_map").values.values()}
            return find([require_inside(shard, path) for shard in sorted(shards)])
        if path.exists():
            return [path]
    folder = config.path.parent
    if any(folder.glob("model-*.safetensors")):
        raise ModelError(f"{folder / f'model{_INDEX}'} is missing")
    advice = "if the weights are pickles, which are never loaded, save them as safetensors"
    raise ModelError(f"{folder / names[0]} is missing: {advice}")


def _candidates(config: Config) -> Iterator[str]:
    """In the order of transformers, then under the names that AutoGPTQ gives."""
    if config.has("transformers_weights"):
        name = str(config.values["transformers_weights"])
        if not name.endswith((_SINGLE, _INDEX)):
            raise ModelError(f"{config.path}: transformers_weights must name a safetensors file or index, not {name}")
        yield name
        return
    yield from ("model" + _SINGLE, "model" + _INDEX)
    quantizers = [config.section("quantization_config")] if config.has("quantization_config") else []
    quantizers += [Config.read(path) for path in map(config.path.with_name, QUANTIZER_FILES) if path.exists()]
    stems = [each.values.get("model_file_base_name") for each in quantizers]
    stems += [f"gptq_model-{each.values.get('bits')}bit-{each.values.get('group_size', -1)}g" for each in quantizers]
    yield from (
        f"{stem}{suffix}" for stem in dict.fromkeys(map(str, filter(None, stems))) for suffix in (_INDEX, _SINGLE)
    )
