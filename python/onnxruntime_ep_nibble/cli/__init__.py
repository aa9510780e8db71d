"""The `nibble` command. Each subcommand imports its libraries when it runs, so that `--help` is quick."""

import os
import signal
import sys
from collections.abc import Sequence

# ONNX Runtime's wheels report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Idle BLAS threads would spin on the cores that the kernels need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A failure is one line on standard error."""
    # Being told to stop then unwinds as Ctrl-C does, which removes unfinished files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from .commands import dispatch

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:  # The reader has had enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        return _fail(f'{error.name} is not installed: pip install "onnxruntime-ep-nibble[cli]"')
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        return _fail(" ".join(str(error).split()) or type(error).__name__)


def _fail(cause: str, status: int = 1) -> int:
    print(f"error: {cause}", file=sys.stderr)
    return status
