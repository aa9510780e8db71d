"""Where the CUDA provider puts a model's weights. It alone decides that, and this reads its figures."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields

from ._calls import calls

# The provider's own line would go to ONNX Runtime's log, beside the one from `announce`.
QUIET = {"placement_log": "0"}
_log = logging.getLogger("onnxruntime_ep_nibble")


@dataclass(frozen=True)
class Placement:
    """docs/large-models.md describes the fields."""

    summary: str
    refusal: str | None
    cap: int | None
    gpu_bytes: int
    needed_bytes: int
    overhead_bytes: int
    dense_bytes: int
    gpu_expert_bytes: int
    staging_bytes: int
    reserve_bytes: int
    spare_bytes: int
    host_expert_bytes: int
    host_table_bytes: int
    host_needed_bytes: int
    host_free_bytes: int
    experts: int
    host_experts: int
    stream_tokens: int | None
    work_bytes: int
    work_bytes_per_token: int

    @property
    def uses_host(self) -> bool:
        return bool(self.host_experts or self.host_table_bytes)


def last_placement() -> Placement | None:
    """Of the session that this thread has last tried to open."""
    figures = json.loads(calls().placement() or "null")
    return Placement(**{field.name: figures[field.name] for field in fields(Placement)}) if figures else None


def is_forced(options: Mapping[str, str]) -> bool:
    return options.get("host_experts", "auto") != "auto"


def announce(line: str, placement: Placement, options: Mapping[str, str]) -> None:
    _log.log(
        logging.WARNING if placement.uses_host and not is_forced(options) else logging.INFO,
        "Nibble's placement: %s",
        line,
    )
