"""Builds single nodes, runs them on a back end, and knows their right answers. For the command and the tests."""

import os

# ONNX Runtime's wheels report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The reference has threads of its own, and idle BLAS threads would spin on the cores that the kernels need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
