"""The engine's loop: it has the runner and the sampler take the steps that the scheduler plans."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from nibble_models.errors import ModelError, PromptError
from nibble_models.grammar import Grammars, Matcher
from nibble_models.sampling import Sampler

from .events import Counts, Draw, Event, Failure, Progress, Token
from .holding import Store
from .memory import HOST, free_bytes
from .planning import Limits, Size, Wishes, plan_limits
from .pools import Pool
from .request import Request
from .sampler import Ask, Sampling, Seat
from .scheduler import Scheduler
from .sequence import Due, Sequence
from .step import NONE, Runner


@dataclass(slots=True)
class _Drawer:
    """What a request needs once its first logits are there."""

    seat: Seat
    scorer: Seat | None
    matcher: Matcher | None


class Engine:
    """For one thread at a time. Requests have keys, which their events carry."""

    def __init__(
        self, runner: Runner, wishes: Wishes, variant: str | None = None, agreed: Limits | None = None
    ) -> None:
        """`agreed` are limits for which the weights have left just enough. Otherwise they follow the free memory."""
        self._runner = runner
        layout, on_gpu = runner.layout, runner.place != HOST
        self._limits = limits = agreed or plan_limits(
            layout, wishes, runner.folder.context_length, free_bytes(runner.place), on_gpu
        )
        self.max_length, self.max_batch = limits.length, limits.sequences
        runner.allocate(limits.tokens, limits.sequences, limits.rows, limits.saved_rows)
        pools = [Pool(size, partial(runner.grow, index)) for index, size in enumerate(limits.pools)]
        states = None if layout.state_bytes is None else pools.pop()
        rows = Pool(Size(limits.saved_rows, limits.saved_rows))
        self._store = Store(layout, pools, states, rows, runner.copy_block)
        self._grammars, self._compiler, self._counts = Grammars(runner.folder), ThreadPoolExecutor(1), Counts()
        self._no_memory = "out of memory on the GPU" if on_gpu else "out of memory"
        threads = runner.session.get_session_options().intra_op_num_threads
        asks = limits.rows + limits.sequences  # A draw from saved logits takes no row of the step.
        self._sampling = Sampling(runner.logits, runner.tokens, asks, variant, threads)
        self._start_empty()
        if agreed:  # Or another model, or another program, could take their memory first.
            self._take_pools()

    def reset(self) -> None:
        """Drops every request and the prefix cache. A step that has failed or was interrupted calls for it."""
        self._sampling.reset()
        self._start_empty()

    def abandon(self, error: ModelError) -> list[tuple[int, Event]]:
        """After a step that has failed. Returns the last events of all requests, and resets."""
        events = [*self._scheduler.events, *((key, Failure(error)) for key in self._sequences)]
        self.reset()
        return events

    def _start_empty(self) -> None:
        store = self._store
        for pool in (*store.pools, store.rows):
            pool.clear()
        self._store = Store(store.layout, store.caches, store.states, store.rows, store.copy_block)
        self._scheduler = Scheduler(self._store, self._limits, self._counts, self._no_memory)
        self._sequences: dict[int, Sequence] = {}
        self._drawers: dict[Sequence, _Drawer] = {}
        self._matchers: dict[Sequence, Future[Matcher]] = {}
        self._compiling: deque[Sequence] = deque()
        self._has_run = False

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences or self._scheduler.events)

    def submit(self, key: int, request: Request) -> None:
        sequence, events = Sequence(key, request, self.max_length), self._scheduler.events
        if sequence.prompt_length > self.max_length:
            message = f"{sequence.prompt_length} tokens do not fit the cache, which has room for {self.max_length}"
            events.append((key, Failure(PromptError(f"{message}: give a larger cache_tokens, or --cache-tokens"))))
        elif request.max_tokens == 0 and sequence.unscored == sequence.prompt_length:
            events.append((key, Progress(0)))
        else:
            self._sequences[key] = sequence
            if request.grammar is None:
                self._scheduler.waiting.append(sequence)
            else:
                matcher = self._compiler.submit(self._grammars.matcher, request.grammar, request.stop_tokens)
                self._matchers[sequence] = matcher
                self._compiling.append(sequence)

    def cancel(self, key: int) -> None:
        if sequence := self._sequences.get(key):
            self._end(sequence)
        self._scheduler.events[:] = [event for event in self._scheduler.events if event[0] != key]

    def step(self) -> list[tuple[int, Event]]:
        """On a GPU, the events are those of the step before, and this one is still running."""
        runner, scheduler = self._runner, self._scheduler
        if self._compiling:
            self._queue_compiled()
        due = self._take_due()
        parts = scheduler.plan(is_drawing=bool(due))
        if parts:
            if runner.runs_ahead and self._has_run and not due:
                runner.tokens.read(1)  # No draw would keep the host from queueing all of a long prompt.
            runner.prepare(parts)
        if not runner.runs_ahead:
            if parts:
                runner.run()
            due = self._take_due()
        due = self._ask(due)
        if parts and runner.runs_ahead:
            runner.run()
        self._has_run = bool(parts)
        if due:
            self._answer(due, iter(self._sampling.collect()))
        events, scheduler.events = scheduler.events, []
        for key, event in events:
            if type(event) is Failure and key in self._sequences:
                self._end(self._sequences[key])
        return events

    def _queue_compiled(self) -> None:
        """Grammars compile on a thread of their own, so that a large one does not hold up the running answers."""
        if len(self._compiling) == len(self._sequences):
            wait([self._matchers[self._compiling[0]]])
        while self._compiling and self._matchers[self._compiling[0]].done():
            self._scheduler.waiting.append(self._compiling.popleft())

    def _take_due(self) -> list[Due]:
        due, self._scheduler.due = self._scheduler.due, []
        return [each for each in due if not each.sequence.is_over]

    def _ask(self, due: list[Due]) -> list[Due]:
        """Returns those for which the sampler has been asked."""
        asks, asked = list[Ask](), []
        for each in due:
            sequence, row, length, scores, _ = each
            if sequence.is_over:
                continue
            try:
                drawer = self._drawers.get(sequence) or self._begin(sequence)
                mask = drawer.matcher.mask() if drawer.matcher and not scores else None
            except (PromptError, ModelError) as error:
                self._fail(sequence, error)
                continue
            asked.append(each)
            if scores and drawer.scorer:
                given = enumerate(sequence.tokens[length : length + scores])
                asks += [Ask(drawer.scorer, row + index, length + index, NONE, token) for index, token in given]
                continue
            asks.append(Ask(drawer.seat, row, length, sequence.destination, NONE, mask))
        if asks:
            self._sampling.submit(asks)
        for sequence, row, _, _, mark in asked:
            if mark and sequence.holding and (saved := sequence.holding.save_row(mark)) != NONE:
                logits = self._runner.logits
                size = logits.size // logits.shape[0]
                logits.copy_from(logits, row * size, (self._limits.rows + saved) * size, size)
        return asked

    def _begin(self, sequence: Sequence) -> _Drawer:
        request, begin = sequence.request, self._sampling.begin
        matcher = self._matchers[sequence].result() if sequence in self._matchers else None
        seat = begin(request.sampler, request.prompt, request.logprobs or 0)
        scorer = None if request.prompt_logprobs is None else begin(Sampler(), (), request.prompt_logprobs)
        self._drawers[sequence] = drawer = _Drawer(seat, scorer, matcher)
        return drawer

    def _answer(self, due: list[Due], draws: Iterator[Draw]) -> None:
        events = self._scheduler.events
        for sequence, _, length, scores, _ in due:
            if scores:
                self._score(sequence, length, list(islice(draws, scores)))
                continue
            draw = next(draws)
            if sequence.is_over:
                continue
            if draw.token < 0:
                self._fail_at(sequence, length)
                continue
            if not sequence.is_sound or length == sequence.prompt_length:
                self._scheduler.confirm(sequence)
            sequence.tokens.append(draw.token)
            self._counts.generated_tokens += 1
            if draw.token in sequence.request.stop_tokens:
                reason: str | None = "stop"
            else:
                reason = "length" if length >= sequence.last_length else None
            events.append((sequence.key, Token(draw, reason)))
            if reason:
                self._end(sequence)
            elif sequence.request.grammar is not None:
                self._accept(sequence, draw.token)

    def _score(self, sequence: Sequence, length: int, draws: list[Draw]) -> None:
        if sequence.is_over:
            return
        if bad := [index for index, draw in enumerate(draws) if draw.token < 0]:
            self._fail_at(sequence, length + bad[0])
            return
        unread = sequence.prompt_length - length - len(draws)
        self._scheduler.events.append((sequence.key, Progress(unread, 0, draws)))
        if not unread and sequence.request.max_tokens == 0:
            self._end(sequence)

    def _accept(self, sequence: Sequence, token: int) -> None:
        try:
            if matcher := self._drawers[sequence].matcher:
                matcher.accept(token)
        except PromptError as error:
            self._fail(sequence, error)

    def _fail_at(self, sequence: Sequence, length: int) -> None:
        advice = ". If its activations pass f16's range, export it with --float bf16 or --float f32"
        is_f16 = self._runner.logits.dtype == "float16"
        sequence.is_sound = False
        self._fail(sequence, ModelError(f"the model's logits after token {length} are not finite{advice * is_f16}"))

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._scheduler.events.append((sequence.key, Failure(error.with_traceback(None))))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        del self._sequences[sequence.key]
        if matcher := self._matchers.pop(sequence, None):
            matcher.cancel()
        if matcher and sequence in self._compiling:
            self._compiling.remove(sequence)
        elif not sequence.is_over:
            self._scheduler.end(sequence)
        if drawer := self._drawers.pop(sequence, None):
            for seat in filter(None, (drawer.seat, drawer.scorer)):
                self._sampling.end(seat)

    def _take_pools(self) -> None:
        if not all(pool.reserve(1) for pool in self._store.pools):
            raise ModelError(f"{self._no_memory} for the caches")

    def warm_up(self) -> None:
        """Takes the pools' first memory, and on a GPU that of the largest step, so that a lack of it shows now."""
        self._take_pools()
        if self._runner.place == HOST:  # The system gives a page only when it is first written.
            for index, pool in enumerate(self._store.caches):
                for block in range(1, pool.capacity):
                    self._runner.copy_block(index, 0, block)
        length = min(self._limits.tokens if self._runner.place != HOST else 2, self.max_length)
        self.submit(0, Request([0] * length, Sampler(), max_tokens=3))
        while self.is_busy:
            self.step()
        self._counts = Counts()
        self.reset()

    def counts(self) -> Counts:
        pools, scheduler = self._store.pools, self._scheduler
        blocks = {"blocks_used": sum(pool.used for pool in pools), "blocks": sum(pool.size.limit for pool in pools)}
        return replace(self._counts, running=len(scheduler.running), waiting=len(scheduler.waiting), **blocks)

    def cache_bytes(self) -> int:
        """Of the blocks and states that have been written to."""
        layout = self._store.layout
        sizes = [*(caches.block_bytes for caches in layout.caches), layout.state_bytes or 0]
        return sum(pool.touched * size for pool, size in zip(self._store.pools, sizes, strict=False))

    def close(self) -> None:
        """Frees the device's memory, whoever still refers to the engine."""
        # The buffers go first: the provider gives its cached memory back as its last session is released.
        session = self._runner.session if vars(self) else None
        vars(self).clear()
        del session

    def __del__(self) -> None:
        self.close()
