"""The command line: `run` and `export`."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import onnxruntime

import onnxruntime_ep_nibble

from .chat import Chat
from .export import export
from .files import require_vacant
from .folder import LAST_LOGITS_GRAPH_FILE, Folder
from .generate import Decoder, greedy
from .hub import DEFAULT_MODEL, find_checkpoint, find_export
from .placement import describe_device, describe_nodes


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Being told to stop then unwinds as Ctrl-C does, which removes an unfinished export.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.command(arguments)
    except KeyboardInterrupt:
        _report("error: interrupted")
        return 130
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        _report(f"error: {' '.join(str(error).split()) or type(error).__name__}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nibble_models")
    commands = parser.add_subparsers(required=True)

    run = commands.add_parser("run", help="stream a model's answer to a prompt")
    run.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="an exported folder or a Hugging Face name")
    run.add_argument("--prompt", required=True)
    run.add_argument("--max-new-tokens", type=_positive, default=256, metavar="N", help="default: %(default)s")
    run.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    run.set_defaults(command=_run)

    exporter = commands.add_parser("export", help="write a checkpoint as an int4 ONNX folder")
    exporter.add_argument("checkpoint", help="a folder or a Hugging Face name")
    exporter.add_argument("out", type=Path, help="the folder to create")
    exporter.set_defaults(command=_export)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _export(arguments: argparse.Namespace) -> None:
    require_vacant(arguments.out)  # Before any download.
    export(find_checkpoint(arguments.checkpoint), arguments.out)
    _report(f"Exported to {arguments.out}")


def _run(arguments: argparse.Namespace) -> None:
    folder = Folder.open(find_export(arguments.model))
    chat = Chat(folder.path)
    prompt = chat.encode(arguments.prompt)
    # Fatal messages only: errors arrive as exceptions, and ONNX Runtime would warn on every run of the nodes that it
    # keeps, which the count below covers.
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime_ep_nibble.session(folder.path / LAST_LOGITS_GRAPH_FILE, arguments.device)
    _report(f"Device: {describe_device(session, int(arguments.device.partition(':')[2] or 0))}")
    _report(f"Nodes on Nibble: {describe_nodes(session)}\n")

    decoder = Decoder(session, folder)
    start = time.perf_counter()
    logits = decoder.feed(prompt)
    prompt_read = time.perf_counter()
    for text in chat.decode(greedy(decoder, logits, arguments.max_new_tokens)):
        print(text, end="", flush=True)
    end = time.perf_counter()
    print(flush=True)
    _report(f"\nPrompt: {_rate(len(prompt), prompt_read - start)}")
    if steps := decoder.length - len(prompt):
        _report(f"Answer: {_rate(steps, end - prompt_read)}")
    if steps + 1 == arguments.max_new_tokens or decoder.length == folder.context_length:
        _report("The answer reached --max-new-tokens or the end of the context, and may be cut short.")


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"


def _report(line: str) -> None:
    """Standard output is kept for the answer."""
    print(line, file=sys.stderr)
