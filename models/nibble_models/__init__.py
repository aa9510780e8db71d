"""Exports Hugging Face checkpoints to quantized ONNX folders, and generates text from those."""

import os

# ONNX Runtime reads this when it is imported, which the modules of this package do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
