"""Runs the model from write_layer.py on Nibble's fastest device.

python examples/provider.py layer.onnx
"""

import sys

import numpy as np

import onnxruntime_ep_nibble as nibble

session = nibble.session(sys.argv[1])
(y,) = session.run(None, {"x": np.sin(np.arange(128, dtype=np.float32))[None]})
print(*y[0, :4])
