"""ONNX Runtime's errors, as a user should read them."""

import re

_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error creating execution provider: ")
# Where in its source an exception was thrown: a file, a line and a C++ signature.
_ORIGIN = re.compile(r"/\S+\.(?:cc|h):\d+ [^\n(]*\((?:[^()\n]|\([^()\n]*\))*\)(?: const)?(?: \[with [^\n]*?\])? ")


def cause_of(error: BaseException) -> str:
    """On one line."""
    return " ".join(_ORIGIN.sub("", _STATUS.sub("", str(error))).split())
