"""ONNX Runtime's log."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

VERBOSE, INFO, WARNING, FATAL = 0, 1, 2, 4


@dataclass
class Log:
    text: str = ""

    def variants(self) -> list[str]:
        """The kernel variants that ran, in order of first use. They are logged at the verbose level."""
        return list(dict.fromkeys(re.findall(r"\bvariant=(\w+)", self.text)))


@contextlib.contextmanager
def captured_log() -> Iterator[Log]:
    """What ORT's logger writes to the process's standard error; the text is there once the block ends."""
    log, stderr = Log(), os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            file.seek(0)
            log.text = file.read().decode(errors="replace")
