"""The `nibble` command. Each subcommand imports its libraries when it runs, so that `--help` is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._messages import cause_of

# Idle BLAS threads would spin on the cores that the kernels need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


class _Terminated(SystemExit):
    """Being told to stop unwinds as Ctrl-C does, which removes unfinished files. Unlike Ctrl-C, it ends a chat."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A failure is one line on standard error."""
    signal.signal(signal.SIGTERM, _terminate)
    try:
        from .commands import dispatch

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except (KeyboardInterrupt, _Terminated):
        return _fail("interrupted", 130)
    except BrokenPipeError:  # The reader has had enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        return _fail(f'{error.name} is not installed: in a checkout of Nibble, run pip install ".[cli]"')
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        return _fail(cause_of(error) or type(error).__name__)


def _fail(cause: str, status: int = 1) -> int:
    print(f"error: {cause}", file=sys.stderr)
    return status
