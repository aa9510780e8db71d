"""`nibble serve`."""

import ipaddress
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import click

from ..server.policy import MAX_BODY_BYTES, MAX_QUEUE, Policy
from .shared import (
    batch_tokens_option,
    cache_tokens_option,
    device_option,
    gpu_memory_option,
    max_batch_option,
    plugin_options,
    recipe_options,
    threads_option,
)

if TYPE_CHECKING:
    from nibble_models.folder import Folder

    from ..engine.core import Engine
    from ..engine.planning import Wishes


def _replicas(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    """0 is for auto."""
    if text is not None and text != "auto" and not (text.isdecimal() and int(text)):
        raise click.BadParameter(f"{text} is neither a positive number nor auto")
    return None if text is None else int(text.replace("auto", "0"))


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Any but the loopback needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any that is free.")
@click.option("--served-name", metavar="NAME", help="The model's name in requests. Default: MODEL as it is written.")
@click.option("--api-key", metavar="KEY", envvar="NIBBLE_API_KEY", show_envvar=True, help="Clients must send it.")
@click.option("--no-api-key", is_flag=True, help="Serve anyone who can reach --host.")
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that clients use for it. May be repeated."
)
@click.option(
    "--allow-origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="Lets the web pages of an origin such as http://localhost:3000 call it. May be repeated.",
)
@max_batch_option
@batch_tokens_option
@cache_tokens_option
@click.option("--prefix-cache/--no-prefix-cache", default=True, help="Whether prompts that begin alike share work.")
@click.option("--max-queue", type=click.IntRange(0), default=MAX_QUEUE, help="The most sequences beyond a full batch.")
@click.option("--max-body-bytes", type=click.IntRange(1), default=MAX_BODY_BYTES, help="The largest request.")
@device_option
@gpu_memory_option
@click.option(
    "--replicas",
    metavar="N|auto",
    callback=_replicas,
    help="Run so many engines on Ray Serve, each with a GPU or a share of the CPU. auto is one for each GPU.",
)
@recipe_options
@threads_option
@plugin_options
def serve(
    model: str,
    host: str,
    port: int,
    served_name: str | None,
    api_key: str | None,
    no_api_key: bool,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    max_batch: int | None,
    batch_tokens: int | None,
    cache_tokens: int | None,
    prefix_cache: bool,
    max_queue: int,
    max_body_bytes: int,
    device: str,
    replicas: int | None,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    threads: int | None,
    options: dict[str, str],
) -> None:
    """Serve a model through OpenAI's HTTP API.

    MODEL is as for `nibble run`. SIGTERM or Ctrl-C lets the open requests finish, and a second Ctrl-C does not.
    """
    if api_key is not None and (no_api_key or not api_key or api_key != api_key.strip()):
        raise click.UsageError("an API key may not be empty, have spaces around it, or go with --no-api-key")
    from nibble_models.recipes import Choice

    from ..engine.planning import Wishes
    from ..server import listening
    from ..server.app import App
    from .opening import find_folder

    with listening.reserve(host, port) as listener:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not (is_local or api_key or no_api_key):
            raise click.UsageError(
                f"other machines can reach {host}: give --api-key or NIBBLE_API_KEY, or --no-api-key"
            )
        policy = Policy(
            served_name or model,
            api_key,
            None if api_key and not is_local and not hosts else tuple(name.lower() for name in (host, *hosts)),
            tuple(origin.lower().rstrip("/") for origin in origins),
            max_queue,
            max_body_bytes,
        )
        folder = find_folder(model, device, Choice(recipe, bits, block_size))
        wishes = Wishes(max_batch, batch_tokens, cache_tokens, prefix_cache, is_server=True)
        if replicas is None:
            with closing(App(folder, partial(open_engine, folder, device, threads, options, wishes), policy)) as app:
                return listening.serve(app, listener, policy.name)
        from ..server.cluster import local_cluster, share_out

        share = share_out(device, replicas, threads)
        with local_cluster(share.gpus):
            from ..server.replicas import Front

            opener = partial(open_engine, folder, share.device, share.threads, options, wishes)
            listening.serve(Front(folder, opener, policy, share.replicas, share.gpus > 0), listener, policy.name)


def open_engine(
    folder: "Folder", device: str, threads: int | None, options: Mapping[str, str], wishes: "Wishes"
) -> "Engine":
    """In the engine's process. It says where the model runs."""
    import onnxruntime

    from .._log import FATAL, WARNING
    from ..engine.budget import for_requests
    from ..engine.loading import fast_options, open_runner, start_engine
    from .placement import reporting_placement

    onnxruntime.set_default_logger_severity(FATAL)  # Errors arrive as exceptions.
    with reporting_placement(device) as describe:
        planner = partial(for_requests, wishes)
        describe(runner := open_runner(folder, device, threads, fast_options(device, options), WARNING, planner))
    engine = start_engine(runner, wishes, options.get("variant"))
    engine.warm_up()
    return engine
