"""`nibble bench-model`, `bench-llama` and `bench-growth`, which run on the CPU."""

import json
from pathlib import Path

import click

from .bench import only_option, tiny_option, variant_option
from .shared import plugin_options, threads_option

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command("bench-model")
@click.argument("model")
@click.option("--prompt-tokens", type=click.IntRange(1), default=256, help="The tokens of the prefill.")
@click.option("--new-tokens", type=click.IntRange(1), default=64, help="The decoding steps after it.")
@click.option("--turns", type=click.IntRange(1), default=5, help="How often each peer is timed.")
@variant_option
def bench_model(model: str, prompt_tokens: int, new_tokens: int, turns: int, variant: str | None) -> None:
    """Time a whole model on the CPU, beside ONNX Runtime's own kernels.

    MODEL is as for `nibble run`.
    """
    from ..bench import generation

    click.echo(generation.compare(model, generation.Settings(prompt_tokens, new_tokens, turns, variant)))


@click.command("bench-llama")
@click.argument("model")
@click.argument("gguf", type=_FILE)
@click.option("--llama-bench", type=_FILE, required=True, help="llama.cpp's program of that name.")
@click.option(
    "--context", "contexts", type=click.IntRange(2), multiple=True, default=[512, 4096], help="May be repeated."
)
@click.option("--turns", type=click.IntRange(1), default=3, help="How often each peer is timed.")
@threads_option
@plugin_options
def bench_llama(
    model: str,
    gguf: Path,
    llama_bench: Path,
    contexts: tuple[int, ...],
    turns: int,
    threads: int | None,
    options: dict[str, str],
) -> None:
    """Time a whole model on the CPU, beside llama.cpp.

    MODEL is as for `nibble run`, and GGUF is the same model for llama.cpp.
    """
    from .._runtime import usable_threads
    from ..bench import llama

    for row in llama.compare(
        llama.Contest(model, gguf, llama_bench, contexts, threads or usable_threads(), turns, options)
    ):
        click.echo(json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in row.items()}))


@click.command("bench-growth")
@click.option("--tokens", type=click.IntRange(1), default=128, help="The smaller of the two token counts.")
@only_option
@variant_option
@tiny_option
def bench_growth(tokens: int, only: str, variant: str | None, tiny: bool) -> None:
    """Show how time and memory on the CPU grow with ten times the tokens."""
    from ..bench import growth, workloads

    chosen = workloads.select(workloads.of_groups("cpu", ("main", "w4a8")), only, (), tiny)
    click.echo(growth.measure(chosen, tokens, variant))
