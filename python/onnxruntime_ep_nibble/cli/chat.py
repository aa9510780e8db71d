"""The turns of a chat. One that is stopped or refused does not end it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nibble_models.errors import PromptError

from .conversation import Conversation
from .messages import CLEAR, is_terminal, piped_lines, typed_messages
from .shared import report


def chat(conversation: Conversation) -> None:
    typed, refused = is_terminal(), 0
    for message in typed_messages() if typed else piped_lines():
        if message.strip() == CLEAR:
            conversation.turns.clear()
            report("The chat starts over.")
        elif message.strip():
            try:
                with _noting_ctrl_c(typed) as is_stopped:
                    conversation.answer(message, is_stopped)
            except PromptError as error:
                refused += 1
                advice = f" {CLEAR} forgets the earlier turns." if conversation.turns else ""
                report(f"Not answered: {error}.{advice}")
    if refused and not typed:  # A script has not seen it happen.
        raise PromptError(f"{refused} of the messages could not be answered")


@contextmanager
def _noting_ctrl_c(enabled: bool) -> Iterator[Callable[[], bool]]:
    """An exception could strike between a step and its bookkeeping, and leave the cache out of step with the chat."""
    presses: list[int] = []
    earlier = signal.getsignal(signal.SIGINT)
    if enabled:
        signal.signal(signal.SIGINT, lambda number, _frame: presses.append(number))
    try:
        yield lambda: bool(presses)
    finally:
        signal.signal(signal.SIGINT, earlier)
