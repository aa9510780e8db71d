"""The reference's former place, kept until the model tests import it from the package."""

from onnxruntime_ep_nibble.harness.reference import Node, evaluate, tolerance, worst_row_error

__all__ = ["Node", "evaluate", "tolerance", "worst_row_error"]
