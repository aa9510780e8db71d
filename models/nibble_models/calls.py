"""Finds tool calls in a reply."""

from dataclasses import dataclass


@dataclass
class ToolCall:
    """A whole call, or the part of it that is new. Only its first part has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON text.
