"""Whom the server answers, and how much it takes."""

from dataclasses import dataclass, field

MAX_BODY_BYTES = 8 << 20
MAX_HEAD_BYTES = 1 << 20  # Of a request's line and headers.
MAX_QUEUE = 1024
MAX_DEPTH = 64  # Of a body's JSON, and so of a schema in it.
MAX_N = 128
MAX_CHOICES = 256  # Of one request: its prompts times its `n`.
MAX_ECHOED_SCORES = 1 << 21  # Of one request's prompts, with the alternatives. Each takes some 200 bytes.
MAX_STOPS, MAX_STOP_CHARACTERS = 32, 256
STALL_SECONDS = 60  # For a client that sends or reads nothing.


@dataclass(frozen=True)
class Policy:
    name: str  # The model's, in requests.
    api_key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] | None = ()  # The names that Host may have, beside localhost. None is for any.
    origins: tuple[str, ...] = ()  # Of the web pages that may call.
    max_queue: int = MAX_QUEUE  # The choices that may be open beyond a full batch.
    max_body_bytes: int = MAX_BODY_BYTES
