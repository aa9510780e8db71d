"""The engine's loop: it has the runner and the sampler take the steps that the scheduler asks for."""

import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nibble_models.errors import ModelError

from .._messages import cause_of
from .memory import HOST
from .request import Request
from .runner import Runner, Slot
from .sampler import Draw, Drawer, SamplerSession
from .scheduler import Chunk, History, Limits, Scheduler

# The tokens of a prompt that are read at once. Working memory grows with them.
_CPU_CHUNK, _GPU_CHUNK = 512, 4096


@dataclass(frozen=True)
class Progress:
    """Of a prompt. The first one of a request comes before any step."""

    unread: int
    scores: list[Draw] = field(default_factory=list)  # Of the tokens after those just read, if they were asked for.


@dataclass(frozen=True)
class Token:
    draw: Draw
    finish_reason: str | None


class _Sequence:
    """A slot, with the request that it serves or last served."""

    def __init__(self, runner: Runner, sampler: SamplerSession) -> None:
        self._runner, self._sampler = runner, sampler
        self.slot, self._history = Slot(runner), History()

    def begin(self, request: Request, scheduler: Scheduler) -> int:
        """Returns how many of the prompt's tokens the slot already holds."""
        self._request, self._scheduler = request, scheduler
        slot = self.slot
        reused = slot.go_back(*scheduler.reusable(self._history))
        slot.copies.wanted = scheduler.mark
        slot.reserve(scheduler.capacity(slot.capacity))
        self._history = self._history.cut_to(reused)
        self._after_prompt = scheduler.history_after_prompt(self._history)
        self._unread: int | None = None
        self._drawer = Drawer.of_answer(
            self._sampler, slot.last_logits, slot.cursor, request.sampler, request.prompt, request.logprobs or 0
        )
        return reused

    def read(self, chunk: Chunk) -> list[Draw]:
        request, tokens = self._request, self._request.prompt[chunk.start : chunk.end]
        self.slot.read(tokens, len(tokens) if chunk.is_scored else 1)
        self._history.tokens += tokens
        if chunk.end == len(request.prompt):
            self._history = self._after_prompt
        if not chunk.is_scored:
            return []
        following = request.prompt[chunk.start + 1 : chunk.end + 1]
        scorer = Drawer.of_given(self._sampler, self.slot.logits, following, request.prompt_logprobs or 0)
        scorer.submit()
        return [self._finite(draw, chunk.start + 1 + row) for row, draw in enumerate(scorer.collect())]

    def draw(self) -> Token:
        """On a GPU, the step that reads the token is queued before the host knows it."""
        if self._unread is not None:
            self._advance(self._unread)
            self._history.tokens.append(self._unread)
        length, may_go_on = self.slot.length, self._scheduler.expect_draw()
        # Saving the state would hold this token up.
        runs_ahead = may_go_on and self._runner.runs_ahead and not self.slot.copies.is_due(length, 1)
        self._drawer.submit()
        if runs_ahead:
            self._advance(None)
        draw = self._finite(self._drawer.collect()[0], length)
        if runs_ahead:
            self._history.tokens.append(draw.token)
        self._unread = None if runs_ahead else draw.token
        return Token(draw, "stop" if draw.token in self._request.stop_tokens else None if may_go_on else "length")

    def _advance(self, token: int | None) -> None:
        self.slot.reserve(self._scheduler.capacity(self.slot.capacity))
        self.slot.advance(token)

    def _finite(self, draw: Draw, length: int) -> Draw:
        if draw.token >= 0:
            return draw
        advice = ". If its activations pass f16's range, export it with --float bf16 or --float f32"
        is_f16 = self._runner.logits_type == "float16"
        raise ModelError(f"the model's logits after token {length} are not finite{advice * is_f16}")


class Engine:
    """Any number of requests may be under way, each in a slot of its own. They take turns, a step at a time."""

    def __init__(self, runner: Runner, sampler: SamplerSession) -> None:
        chunk = _CPU_CHUNK if runner.place == HOST else _GPU_CHUNK
        self._limits = Limits(runner.folder.context_length, chunk, runner.gives_every_row, runner.states.remembers)
        self._new_sequence: Callable[[], _Sequence] | None = lambda: _Sequence(runner, sampler)
        # Reentrant, since the garbage collector may close a stream in the middle of another's step.
        self._lock = threading.RLock()
        # Only these refer to sessions and slots, so that `close` frees those whatever streams are still open.
        self._active: dict[Scheduler, _Sequence] = {}
        self._idle: _Sequence | None = None  # The last to finish. The next prompt may begin as its did.

    def run(self, request: Request) -> Generator[Progress | Token]:
        """Closing the generator cancels the request."""
        scheduler = Scheduler(request, self._limits)
        try:
            with self._step(scheduler):
                reused = self._sequence_of(scheduler).begin(request, scheduler)
            yield Progress(len(request.prompt) - reused)
            for chunk in scheduler.chunks(reused):
                with self._step(scheduler):
                    scores = self._active[scheduler].read(chunk)
                yield Progress(len(request.prompt) - chunk.end, scores)
            is_finished = scheduler.max_tokens == 0
            while not is_finished:
                with self._step(scheduler):
                    token = self._active[scheduler].draw()
                is_finished = token.finish_reason is not None
                yield token
        finally:
            with self._lock:
                self._idle = self._active.pop(scheduler, self._idle)

    def _sequence_of(self, scheduler: Scheduler) -> _Sequence:
        assert self._new_sequence is not None
        self._active[scheduler], self._idle = self._idle or self._new_sequence(), None
        return self._active[scheduler]

    @contextmanager
    def _step(self, scheduler: Scheduler) -> Iterator[None]:
        """A step that fails or is interrupted may leave its slot in any state, so that slot is dropped."""
        with self._lock:
            if self._new_sequence is None:
                raise ModelError("the model is closed")
            try:
                yield
            except BaseException as error:
                self._active.pop(scheduler, None)
                # A traceback would keep the slot's memory for as long as the caller keeps the error.
                traceback.clear_frames(error.__traceback__)
                if isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime"):
                    raise ModelError(cause_of(error)) from None
                raise

    def cache_bytes(self) -> int:
        """Of all slots."""
        with self._lock:
            sequences = filter(None, [*self._active.values(), self._idle])
            return sum(cache.buffer.size for each in sequences for cache in each.slot.buffered if cache.buffer)

    def close(self) -> None:
        with self._lock:
            # The slots go first: the provider gives its cached memory back as its last session is released.
            self._active.clear()
            self._idle = None
            self._new_sequence = None

    def __del__(self) -> None:
        self.close()
