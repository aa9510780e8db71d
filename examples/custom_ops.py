"""Runs the model from write_layer.py on ONNX Runtime's own provider, with Nibble's kernels in place of its own.

python examples/custom_ops.py layer.onnx
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported.

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_nibble as nibble

options = ort.SessionOptions()
options.register_custom_ops_library(nibble.get_library_path())
# With onnxruntime-gpu, name CUDAExecutionProvider instead.
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"], enable_fallback=False)
(y,) = session.run(None, {"x": np.sin(np.arange(128, dtype=np.float32))[None]})
print(*y[0, :4])
