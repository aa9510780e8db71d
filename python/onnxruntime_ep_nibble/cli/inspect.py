"""`nibble inspect`."""

import dataclasses
import json

import click

from .shared import plugin_options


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
@plugin_options
def inspect(
    model: str, device: str | None, tokens: tuple[int, ...], verify: bool, as_json: bool, options: dict[str, str]
) -> None:
    """Show a model's layout and memory, and what each device does with its nodes.

    MODEL is an ONNX file, or anything that `nibble run` takes, such as a GGUF file or a checkpoint folder.
    """
    from ..inspection.model import Model
    from ..inspection.report import examine
    from ..inspection.text import render

    report = examine(Model(model), device, options, sorted(set(tokens)), verify)
    click.echo(json.dumps(dataclasses.asdict(report), indent=2) if as_json else render(report))
    if fault := next(report.faults(), None):
        raise RuntimeError(fault)
