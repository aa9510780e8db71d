"""`nibble run`."""

import math
import sys
from collections.abc import Iterator

import click

from .shared import plugin_options, report


def _finite(_context: click.Context, _parameter: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


@click.command()
@click.argument("model")
@click.option("--prompt", help="The message to answer. Without it, each line of standard input is a turn of a chat.")
@click.option("--system", help="A system message.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, help="The longest answer.")
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, callback=_finite, help="0 takes the likeliest token."
)
@click.option("--top-k", type=click.IntRange(1), help="Sample among this many of the likeliest tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1),
    default=1.0,
    callback=_finite,
    help="Sample among the likeliest tokens that have this probability together.",
)
@click.option(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    callback=_finite,
    help="Above 1, tokens that have occurred become less likely.",
)
@click.option("--seed", type=click.IntRange(0), help="Makes sampling repeatable.")
@click.option("--device", default="auto", help="auto, cpu, cuda[:N] or xpu[:N].")
@plugin_options
def run(
    model: str,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    repetition_penalty: float,
    seed: int | None,
    device: str,
    options: dict[str, str],
) -> None:
    """Stream a model's answer to a prompt, or chat with it.

    MODEL is a folder from `nibble export` or from onnxruntime-genai's builder, or a Hugging Face name, which is
    exported on first use.
    """
    if temperature == 0 and (top_k is not None or top_p < 1):
        raise click.UsageError("--top-k and --top-p have no effect without --temperature")
    import numpy as np

    from nibble_models.sampling import Sampler

    from .conversation import Conversation

    sampler = Sampler(temperature, top_k, top_p, repetition_penalty, np.random.default_rng(seed))
    conversation = Conversation(model, device, options, system)
    for message in _typed_messages() if prompt is None else [prompt]:
        conversation.answer(message, sampler, max_new_tokens)


def _typed_messages() -> Iterator[str]:
    report("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        click.echo("\n> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            report("")
            return
        if line.strip():
            yield line.rstrip("\r\n")
