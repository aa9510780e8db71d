"""`nibble bench-offload`."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from ..bench.shapes import SHAPES, TINY
from .bench import tiny_option
from .shared import plugin_options, recipe_options

if TYPE_CHECKING:
    from ..bench.offload_llama import Peer

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_COUNT = click.IntRange(1)
_SETTINGS = ("gpu_memory", "batch_tokens", "cache_tokens")


@click.command("bench-offload")
@click.argument("model", required=False)
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Of a model with random weights, in place of MODEL.")
@click.option("--gpu-memory", metavar="SIZE", help="The cap, such as 8GB. Default: what is free.")
@click.option("--context", "contexts", type=_COUNT, multiple=True, help="A prompt's tokens. Default: 512 and 4096.")
@click.option("--expert-cache", "caches", type=click.Choice([0, 1]), multiple=True, help="Default: both.")
@click.option("--repeats", type=_COUNT, default=5, help="How often a loaded model is timed.")
@click.option("--turns", type=_COUNT, default=1, help="How often each peer is loaded.")
@click.option("--soak", type=_COUNT, metavar="STEPS", help="Then watch both memories for this many decoding steps.")
@click.option("--batch-tokens", type=_COUNT, help="As for `nibble serve`.")
@click.option("--cache-tokens", type=_COUNT, help="As for `nibble serve`.")
@click.option("--llama-bench", type=_FILE, help="llama.cpp's program of that name.")
@click.option("--gguf", type=_FILE, help="The same model for llama.cpp.")
@click.option("--llama-decode", metavar="FLAGS", multiple=True, help="Of a run of llama-bench that decodes.")
@click.option("--llama-prefill", metavar="FLAGS", multiple=True, help="Of one that reads the longest prompt.")
@tiny_option
@recipe_options
@plugin_options
def bench_offload(**given: Any) -> None:
    """Time a model that is larger than the GPU, and count its memory.

    MODEL is as for `nibble run`. Repeat --context, --expert-cache, --llama-decode or --llama-prefill to give several.
    """
    flags = SimpleNamespace(**given)
    if bool(flags.model) == bool(flags.shape):
        raise click.UsageError("give either MODEL or --shape")
    peer = _peer(flags)
    from nibble_models.recipes import Choice

    from .. import _choose
    from ..bench import offload
    from ..bench.decoder import exported

    _choose("cuda")  # Before the long work.
    source = flags.model or SHAPES[flags.shape] | (TINY if flags.tiny else {})
    settings = {name: given[name] for name in _SETTINGS if given[name]} | flags.options
    contexts, new_tokens = ((8, 40), 4) if flags.tiny else ((512, 4096), 64)

    def show(row: dict[str, Any], **labels: object) -> None:
        click.echo(json.dumps({"model": Path(flags.model or flags.shape).name, "settings": settings} | labels | row))

    with exported(source, Choice(flags.recipe, flags.bits, flags.block_size), repeats_experts=True) as folder:
        trial = offload.Trial(folder, flags.contexts or contexts, new_tokens, flags.repeats, flags.soak or 0)
        show(rates := offload.bandwidths(flags.tiny))
        for _ in range(flags.turns):
            for cache in flags.caches or (0, 1):
                for row in offload.measure(trial, settings | {"expert_cache": cache}, rates):
                    show(row, peer="nibble", expert_cache=cache)
            for row in peer.measure(trial) if peer else ():
                show(row, peer="llama.cpp")


def _peer(flags: SimpleNamespace) -> "Peer | None":
    parts = flags.llama_bench, flags.gguf, flags.llama_decode or flags.llama_prefill
    if not any(parts):
        return None
    if not all(parts):
        raise click.UsageError("llama.cpp needs --llama-bench, --gguf, and --llama-decode or --llama-prefill")
    from ..bench.offload_llama import Peer

    return Peer(flags.llama_bench, flags.gguf, flags.llama_decode, flags.llama_prefill)
