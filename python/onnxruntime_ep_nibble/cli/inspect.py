"""`nibble inspect`."""

import dataclasses
import json

import click

from .shared import (
    batch_tokens_option,
    cache_tokens_option,
    gpu_memory_option,
    max_batch_option,
    plugin_options,
    recipe_options,
)


@click.command()
@click.argument("model")
@click.option("--device", help="Only this one: auto, cpu, cuda[:N] or xpu[:N]. Default: every device.")
@click.option(
    "--tokens",
    type=click.IntRange(1),
    multiple=True,
    default=[1, 16, 256],
    help="The token counts to find kernels for. May be repeated.",
)
@click.option("--verify", is_flag=True, help="Check each node, with its own weights, against the float64 reference.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with an entry for every node.")
@gpu_memory_option
@max_batch_option
@batch_tokens_option
@cache_tokens_option
@recipe_options
@plugin_options
def inspect(
    model: str,
    device: str | None,
    tokens: tuple[int, ...],
    verify: bool,
    as_json: bool,
    max_batch: int | None,
    batch_tokens: int | None,
    cache_tokens: int | None,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    options: dict[str, str],
) -> None:
    """Show a model's layout and memory, and what each device does with its nodes.

    MODEL is an ONNX file, or anything that `nibble run` takes, such as a GGUF file or a checkpoint folder.
    With --gpu-memory it only predicts what goes on the GPU and on the host, and needs no GPU for that.
    """
    from nibble_models.recipes import Choice

    from ..engine.planning import Wishes
    from ..inspection.model import Model
    from ..inspection.report import examine
    from ..inspection.text import render

    wishes, choice = Wishes(max_batch, batch_tokens, cache_tokens), Choice(recipe, bits, block_size)
    report = examine(Model(model, choice, reads_weights=False), device, options, wishes, sorted(set(tokens)), verify)
    click.echo(json.dumps(dataclasses.asdict(report), indent=2) if as_json else render(report))
    if fault := next(report.faults(), None):
        raise RuntimeError(fault)
