"""Where a user's messages come from: flags, files, a pipe or the keyboard."""

import os
import select
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from nibble_models.errors import PromptError

from .shared import report

CLEAR = "/clear"
# More than any context holds. It keeps an endless stream from filling the memory.
MAX_CHARACTERS = 1 << 26
_STDIN = 0


def is_terminal() -> bool:
    return os.isatty(_STDIN)


def read_documents(files: Sequence[Path]) -> list[str]:
    documents = []
    for path in files:
        with _open(path) as file:
            documents.append(_read(file, str(path)))
    return documents


def one_message(documents: Sequence[str], prompt: str | None) -> str:
    """The documents, any text that is piped in, and the prompt, with blank lines between them."""
    if not is_terminal() and sys.__stdin__ is not None:  # It is None if the descriptor was closed.
        if not select.select([_STDIN], [], [], 1)[0]:
            report("Waiting for the text on standard input. If there is none, add </dev/null to the command.")
        with _open(_STDIN) as file:
            documents = [*documents, _read(file, "standard input")]
    parts = [document.rstrip("\n") for document in documents if document.strip()]
    if not parts and prompt is None:
        raise PromptError("the prompt is empty")
    return "\n\n".join([*parts, prompt] if prompt else parts)


def piped_lines() -> Iterator[str]:
    with _open(_STDIN) as file:
        while line := file.readline(MAX_CHARACTERS + 1):
            yield _bounded(line, "a line of standard input").rstrip("\n")


def typed_messages() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    report(f"Enter sends, Alt-Enter adds a line, Ctrl-C stops an answer, {CLEAR} starts over, and Ctrl-D ends.")
    with create_app_session(output=create_output(sys.stderr)):
        editor: PromptSession[str] = PromptSession([("ansigreen", "> ")], key_bindings=keys)
        while True:
            try:
                report("")
                yield editor.prompt()
            except KeyboardInterrupt:  # It drops what has been typed.
                continue
            except EOFError:
                return


def _open(source: Path | int) -> TextIO:
    """Bytes that are not UTF-8 become surrogates, so that they fail their own message and no other."""
    return open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=source != _STDIN)


def _read(file: TextIO, name: str) -> str:
    text = _bounded(file.read(MAX_CHARACTERS + 1), name)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PromptError(f"{name} is not UTF-8 text") from None
    return text


def _bounded(text: str, name: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise PromptError(f"{name} has more than {MAX_CHARACTERS} characters")
    return text
