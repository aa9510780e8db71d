"""Says where a model that a command opens runs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nibble_models.placement import describe_counts, describe_nodes, nodes_elsewhere

from .. import _choose
from .._log import captured_log
from ..engine.runner import SessionRunner
from .shared import report


@contextmanager
def reporting_placement(device: str) -> Iterator[Callable[[SessionRunner], None]]:
    """Open the runner inside it, logging warnings, and give that to the function that it yields."""
    _, chosen = _choose(device)
    lines = [f"Device: {chosen.ep_metadata['name']} ({chosen.ep_name})"]

    def describe(runner: SessionRunner) -> None:
        session, agreed = runner.session, runner.agreement
        if agreed and (agreed.placement.uses_host or agreed.placement.cap or agreed.tight_limits):
            lines.append(f"Placement: {agreed.describe()}")
        lines.append(f"Nodes on Nibble: {describe_nodes(session) or 'none'}")
        lines.append(f"Nodes on ONNX Runtime's CPU provider: {describe_counts(nodes_elsewhere(session))}\n")

    with captured_log() as log:
        yield describe
    for warning in re.findall(r"\[W:.*?\] (Nibble.*?)(?:\x1b\[m)?$", log.text, re.MULTILINE):
        report(f"Warning: {warning}")
    report("\n".join(lines))
