"""A Hugging Face name, which may carry a revision and choose a GGUF file."""

import re
from dataclasses import dataclass
from typing import Self

from .errors import ModelError
from .gguf.file_names import is_gguf, part_names

_WORD = r"\w[\w.+-]*"
_PATH = rf"{_WORD}(?:/{_WORD})*"
_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"[/:](?P<file>(?:[^/@:]+/)*[^/@:]+\.(?i:gguf))"
_CHOICE = rf"(?:{_FILE}|:(?P<tag>{_WORD}))"
_FORMS = (
    rf"{_REPOSITORY}@(?P<revision>(?:refs/[\w-]+/)?{_WORD}){_FILE}",  # As Hugging Face's own file system spells it.
    rf"{_REPOSITORY}@(?P<revision>{_PATH}){_CHOICE}?",
    rf"{_REPOSITORY}{_CHOICE}?(?:@(?P<revision>{_PATH}))?",
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    file: str | None = None  # Of a split model, the first.
    tag: str | None = None  # A part of a GGUF file's name, such as Q4_K_M.

    @classmethod
    def parse(cls, text: str) -> Self:
        match = next(filter(None, (re.fullmatch(form, text, re.ASCII) for form in _FORMS)), None)
        if not match or (is_gguf(text) and match["repository"] == text) or {".", ".."} & set(re.split("[/:]", text)):
            if is_gguf(text):
                raise ModelError(f"{text} is neither a file nor a Hugging Face name (owner/model/file.gguf)")
            raise ModelError(f"{text} is neither a folder nor a Hugging Face name (owner/model)")
        return cls(**match.groupdict() | {"file": match["file"] and part_names(match["file"])[0]})

    def __str__(self) -> str:
        parts = zip("/:@", (self.file, self.tag, self.revision), strict=True)
        return self.repository + "".join(mark + part for mark, part in parts if part)
