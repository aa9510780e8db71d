"""Decides which tokens each step reads. It touches no session and no device."""

from collections import deque
from itertools import islice

from nibble_models.errors import ModelError

from .events import Counts, Event, Failure, Progress
from .holding import Holding, Store
from .planning import Limits
from .prefixes import Hit, find
from .sequence import Due, Sequence
from .step import NONE, Part

# So many may pass a request that waits for a prefix, and it waits for so many others.
_LOOK_AHEAD, _MAX_LEADERS = 32, 2
# A lone request gets room for an answer, so that the caches are not copied right after its prompt.
_SPARE_POSITIONS = 512
_UNKNOWN = (0,)


class Scheduler:
    """First come, first served. When blocks run out, the youngest gives its own back and is read again later."""

    def __init__(self, store: Store, limits: Limits, counts: Counts, no_memory: str) -> None:
        self._store, self._limits, self._counts, self._no_memory = store, limits, counts, no_memory
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest first.
        self.due: list[Due] = []  # After the step that was last planned. The caller takes them.
        self.events: list[tuple[int, Event]] = []  # Likewise.

    def plan(self, is_drawing: bool) -> list[Part]:
        """`is_drawing` says whether the step before has draws that the host has not seen."""
        self._parts: list[Part] = []
        self._left_states: list[int] = []
        preemptions = self._counts.preemptions
        reading = self._plan_answers()
        self._tokens = self._limits.tokens - len(self._parts)
        self._row, self._has_chunk = len(self._parts), False
        for sequence in reading:
            self._plan_chunk(sequence)
        if self.waiting and preemptions == self._counts.preemptions:
            self._admit_some()
        if self._store.states:
            for state in self._left_states:
                self._store.states.release(state)
        if self.running and not (self._parts or self.due or is_drawing):
            self._preempt()
        return self._parts

    def _plan_answers(self) -> list[Sequence]:
        """One token of each. Returns the other sequences."""
        parts, reading = self._parts, []
        for sequence in self.running:  # Preemption shortens it.
            read, known, holding = sequence.read, len(sequence.tokens), sequence.holding
            assert holding is not None
            sequence.destination = NONE
            if read >= sequence.last_length:
                continue
            if read < sequence.prompt_length or read < known - 1:
                reading.append(sequence)
                continue
            while read >= holding.room and sequence.holding and not holding.extend(read, read + 1):
                self._preempt()
            source = holding.state
            if sequence.holding is None or (holding.shares_state and not holding.own_state(self._left_states)):
                continue
            if read == known:
                sequence.destination = len(parts)
            self.due.append(Due(sequence, len(parts), read + 1))
            parts.append(Part(sequence.tokens[read:] or _UNKNOWN, read, 1, holding.tables, source, holding.state))
            sequence.read = read + 1
        return reading

    def _plan_chunk(self, sequence: Sequence) -> None:
        start, holding, rows = sequence.read, sequence.holding, self._limits.rows - self._row
        if holding is None or not rows:
            return
        length = min(len(sequence.tokens), sequence.last_length)
        end = min(length, start + (self._limits.chunk or length), *(cut for cut in sequence.cuts if cut > start))
        if end > start + self._tokens:
            if self._limits.chunk and self._has_chunk:
                self._tokens = 0  # It is the first of a later step.
                return
            end = start + self._first_share(end - start)
        scores = 0
        if sequence.unscored < sequence.prompt_length:
            if start < sequence.unscored - 1:  # It was preempted.
                end = min(end, sequence.unscored - 1)
            else:
                end = min(end, start + (rows if self._store.layout.scores_every_row else 1))
                scores = min(end, sequence.prompt_length - 1) - start
        source = holding.state
        if end == start or not holding.extend(start, end):
            return
        if holding.shares_state and not holding.own_state(self._left_states):
            return
        draws = end == len(sequence.tokens)
        self._parts.append(
            Part(sequence.tokens[start:end], start, scores + draws, holding.tables, source, holding.state)
        )
        sequence.read, sequence.is_sound, mark = end, False, None
        is_prompt = end <= sequence.prompt_length == len(sequence.tokens)
        if (
            self._limits.prefix_cache
            and is_prompt
            and (draws or end in sequence.cuts or self._is_milestone(start, end))
        ):
            mark = holding.mark(end, end == sequence.settled and sequence.request.last_role not in (None, "tool"))
        if scores:
            self.due.append(Due(sequence, self._row, start + 1, scores))
            sequence.unscored += scores
        elif is_prompt and sequence.request.prompt_logprobs is None:
            self.events.append((sequence.key, Progress(length - end, sequence.cached or 0)))
        if draws:
            self.due.append(Due(sequence, self._row + scores, end, 0, mark))
        self._tokens -= end - start
        self._row += scores + draws
        self._has_chunk = True

    def _first_share(self, count: int) -> int:
        """Of more tokens than the step has room for. The GPU hides the copying of experts best in equal steps."""
        room, streamed = self._tokens, self._limits.streamed
        if streamed is None or self._has_chunk or not room or count % room < streamed:
            return room
        return -(-count // (count // room + 1))

    def _is_milestone(self, start: int, end: int) -> bool:
        """A long prompt keeps a state each time that its length doubles, for others that share only its start."""
        is_long = end >= (self._limits.chunk or self._limits.tokens)
        return self._store.layout.is_packed and is_long and start.bit_length() < end.bit_length()

    def _admit_some(self) -> None:
        skipped = 0
        while skipped < min(len(self.waiting), _LOOK_AHEAD) and len(self.running) < self._limits.sequences:
            if not self._tokens or self._row == self._limits.rows:
                return
            sequence = self.waiting[skipped]
            hit = self._find(sequence)
            if self._follows_another(sequence, hit):
                skipped += 1
            elif self._admit(sequence, hit):
                del self.waiting[skipped]
            elif self.running:
                return
            else:
                self._refuse(sequence)

    def _find(self, sequence: Sequence) -> Hit:
        is_scored = sequence.unscored == sequence.prompt_length
        most = min(len(sequence.tokens), sequence.last_length) if is_scored else sequence.unscored - 1
        return find(self._store.root, sequence.tokens, self._store.layout, most) if self._limits.prefix_cache else Hit()

    def _follows_another(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether a running request is about to put more of its prompt into the cache."""
        if any(leader.holding and not leader.is_sound for leader in sequence.leaders):
            return True
        is_free = self._limits.prefix_cache and sequence.request.prompt_logprobs is None
        if not is_free or hit.length == len(sequence.tokens) or len(sequence.leaders) == _MAX_LEADERS:
            return False
        shared = hit.length + self._store.layout.block_size
        start = sequence.tokens[:shared]
        for other in islice(reversed(self.running), _LOOK_AHEAD):
            if not other.is_sound and other.tokens[:shared] == start:
                sequence.leaders.append(other)
                return True
        return False

    def _admit(self, sequence: Sequence, hit: Hit) -> bool:
        store, length = self._store, len(sequence.tokens)
        block = store.layout.block_size
        # A third prompt may part from the others where this one does.
        branch = [hit.common] if hit.length + block <= hit.common < length else []
        holding = Holding(store, {hit.length, sequence.settled, sequence.prompt_length, *branch})
        if not self.running:
            store.caches[0].reserve(-(-min(length + _SPARE_POSITIONS, sequence.last_length) // block))
            store.caches[0].is_refused = False
        if not holding.start(hit, length, spare=len(self.running)):
            holding.release(sequence.tokens[:0])
            return False
        self.running.append(sequence)
        sequence.holding, sequence.read, sequence.leaders = holding, hit.length, []
        sequence.cuts = {sequence.settled, *branch} if store.states and self._limits.prefix_cache else set()
        if sequence.cached is None:
            sequence.cached = min(hit.length, length - 1)  # Clients expect the last token to count as read.
            self._counts.prompt_tokens += length
            self._counts.cached_tokens += sequence.cached
            self.events.append((sequence.key, Progress(length - sequence.cached, sequence.cached)))
        sequence.is_sound = hit.length == length
        if hit.length == length:
            self.due.append(Due(sequence, self._limits.rows + holding.row, length))
        else:
            self._plan_chunk(sequence)
        return True

    def confirm(self, sequence: Sequence) -> None:
        """A draw has shown that what it has read is finite."""
        sequence.is_sound = True
        if sequence.holding:
            sequence.holding.release_row()
            if self._limits.prefix_cache:
                sequence.holding.publish(sequence.tokens[: sequence.read])

    def _preempt(self) -> None:
        sequence = self.running[-1]
        if len(self.running) == 1:
            self._refuse(sequence)
        else:
            self._release(self.running.pop())
            self.waiting.appendleft(sequence)
            self._counts.preemptions += 1

    def _refuse(self, sequence: Sequence) -> None:
        """The limits leave room for any one sequence, so the device has less memory than it had."""
        self.events.append((sequence.key, Failure(ModelError(f"{self._no_memory} for {len(sequence.tokens)} tokens"))))
        self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        sequence.is_over, sequence.leaders = True, []
        (self.running if sequence.holding else self.waiting).remove(sequence)
        self._release(sequence)
        for pool in self._store.pools:
            pool.is_refused = False

    def _release(self, sequence: Sequence) -> None:
        if holding := sequence.holding:
            kept = min(sequence.read, len(sequence.tokens)) if sequence.is_sound and self._limits.prefix_cache else 0
            if kept == sequence.read > 0:
                holding.mark(kept)
            holding.release(sequence.tokens[:kept])
        sequence.holding, sequence.destination = None, NONE
