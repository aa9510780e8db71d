"""`nibble run`."""

import math
from pathlib import Path

import click

from .shared import (
    cache_tokens_option,
    device_option,
    gpu_memory_option,
    plugin_options,
    recipe_options,
    threads_option,
)

_TOKENS, _REASONING_TOKENS = 256, 8192


def _finite(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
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
@click.option(
    "--thinking/--no-thinking", default=None, help="Whether the model reasons first. Default: as its template."
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    help=f"The longest answer. Default: {_TOKENS}, or {_REASONING_TOKENS} for a model that reasons.",
)
@click.option("--temperature", type=click.FloatRange(0), callback=_finite, help="0 takes the likeliest token.")
@click.option("--top-k", type=click.IntRange(0), help="Sample among this many of the likeliest tokens; 0 for all.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1),
    callback=_finite,
    help="Sample among the likeliest tokens that have this probability together.",
)
@click.option(
    "--min-p",
    type=click.FloatRange(0, 1),
    callback=_finite,
    help="Sample among the tokens that are at least this times as likely as the likeliest.",
)
@click.option(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    callback=_finite,
    help="Above 1, tokens that have occurred become less likely.",
)
@click.option("--seed", type=click.IntRange(0), help="Makes sampling repeatable.")
@cache_tokens_option
@device_option
@gpu_memory_option
@recipe_options
@threads_option
@plugin_options
def run(
    model: str,
    prompt: str | None,
    files: tuple[Path, ...],
    system: str | None,
    thinking: bool | None,
    max_new_tokens: int | None,
    cache_tokens: int | None,
    device: str,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    threads: int | None,
    options: dict[str, str],
    **sampling: float | None,
) -> None:
    """Stream a model's answer to a prompt, or chat with it.

    MODEL is a folder from `nibble export` or from onnxruntime-genai's builder. Or it is a checkpoint's folder, a GGUF
    file or a Hugging Face name, which is exported on first use.
    The sampling flags have the defaults that its checkpoint recommends.
    """
    _require_temperature(sampling, sampling["temperature"])
    from nibble_models.recipes import Choice

    from ..engine.loading import fast_options
    from ..engine.planning import Wishes
    from . import messages
    from .chat import chat
    from .conversation import Conversation
    from .opening import find_folder, open_model

    documents, wishes = messages.read_documents(files), Wishes(cache_tokens=cache_tokens)
    folder = find_folder(model, device, Choice(recipe, bits, block_size))
    _require_temperature(sampling, sampling["temperature"] or folder.sampling["temperature"])
    opened = open_model(folder, device, threads, fast_options(device, options), wishes)
    variables = {} if thinking is None else opened._chat.thinking_switch(thinking)
    max_tokens = max_new_tokens or (_REASONING_TOKENS if opened._chat.reasons(variables) else _TOKENS)
    settings = {"max_tokens": max_tokens, "chat_template_kwargs": variables, **sampling}
    conversation = Conversation(opened, system, settings)
    if prompt is None and not files:
        chat(conversation)
    else:
        conversation.answer(messages.one_message(documents, prompt))


def _require_temperature(sampling: dict[str, float | None], temperature: float | None) -> None:
    if temperature == 0 and (sampling["top_k"] or sampling["min_p"] or sampling["top_p"] not in (None, 1)):
        raise click.UsageError("--top-k, --top-p and --min-p have no effect without --temperature")
