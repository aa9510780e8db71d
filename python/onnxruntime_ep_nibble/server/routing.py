"""Chooses a request's replica: the one that last saw the longest start of its prompt, unless that one is too busy."""

import random
from collections import OrderedDict
from typing import Any

import xxhash
from pydantic_core import from_json, to_json
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# In the order in which templates write them.
_PROMPT_FIELDS = ("instructions", "tools", "messages", "input", "prompt")
_SHORTEST = 128  # Bytes of JSON. Each further start is twice as long.
_REMEMBERED = 100_000
# A replica is too busy once it has so many more open requests than the idlest, and a quarter more.
_SLACK = 4


def starts_of(body: bytes) -> list[int]:
    """Hashes of a prompt's starts, shortest first. A replica will say what is wrong with a body that has none."""
    try:
        fields = from_json(body)
        text = b"".join(to_json(fields[name]) for name in _PROMPT_FIELDS if fields.get(name))
    except (ValueError, AttributeError):
        return []
    lengths = (_SHORTEST << doublings for doublings in range((len(text) // _SHORTEST).bit_length()))
    return [xxhash.xxh3_64_intdigest(text[:length]) for length in lengths]


class PrefixRouter(RequestRouter):
    """It reads a call's keyword `starts`."""

    def initialize_state(self, **_: Any) -> None:
        self._homes: OrderedDict[int, object] = OrderedDict()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray tries the lists in their order."""
        starts = pending_request.kwargs.get("starts", ()) if pending_request else ()
        shared = {self._homes.get(start): length for length, start in enumerate(starts, 1)}
        loads = {each.replica_id: self.replica_queue_len_cache.get(each.replica_id) or 0 for each in candidate_replicas}
        most = min(loads.values()) * 5 // 4 + _SLACK

        def rank(replica: RunningReplica) -> tuple[bool, int, int, float]:
            load = loads[replica.replica_id]
            return load >= most, -shared.get(replica.replica_id, 0), load, random.random()

        ranked = sorted(candidate_replicas, key=rank)
        for start in starts:
            self._homes[start] = ranked[0].replica_id
            self._homes.move_to_end(start)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [[replica] for replica in ranked]
