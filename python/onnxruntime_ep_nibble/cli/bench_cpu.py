"""`nibble bench-model` and `nibble bench-growth`, which run on the CPU."""

import click

from .bench import only_option, tiny_option, variant_option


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
