"""`nibble run`."""

import math
from pathlib import Path

import click

from .shared import plugin_options, threads_option


def _finite(_context: click.Context, _parameter: click.Parameter, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


@click.command()
@click.argument("model")
@click.option("--prompt", help="The message to answer, after any text that is piped in. Without it, a chat begins.")
@click.option(
    "--file",
    "files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="UTF-8 text that goes before the prompt, in one message. May be repeated.",
)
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
@threads_option
@plugin_options
def run(
    model: str,
    prompt: str | None,
    files: tuple[Path, ...],
    system: str | None,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    repetition_penalty: float,
    seed: int | None,
    device: str,
    threads: int | None,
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

    from . import messages
    from .chat import chat
    from .conversation import Conversation
    from .opening import Setup

    documents = messages.read_documents(files)
    sampler = Sampler(temperature, top_k, top_p, repetition_penalty, np.random.default_rng(seed))
    conversation = Conversation(model, Setup(device, threads, options), system, sampler, max_new_tokens)
    if prompt is None and not files:
        chat(conversation)
    else:
        conversation.answer(messages.one_message(documents, prompt))
