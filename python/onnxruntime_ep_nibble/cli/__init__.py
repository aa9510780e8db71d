"""The `nibble` command. Each subcommand imports its libraries when it runs, so that `--help` is quick."""

import os
import signal
import sys

# ONNX Runtime's wheels report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Idle BLAS threads would spin on the cores that the kernels need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main() -> None:
    # Being told to stop then unwinds as Ctrl-C does, which removes unfinished files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from .commands import nibble

        nibble(prog_name="nibble")
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is not installed: pip install "onnxruntime-ep-nibble[cli]"')
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
