"""Times the operators through ONNX Runtime sessions. Run `python -m bench --help` from the checkout's root."""

import sys
from pathlib import Path

import tests  # noqa: F401  (sets the environment before ONNX Runtime and NumPy load)

sys.path.append(str(Path(__file__).resolve().parent.parent / "python"))
