"""Limits on the values of a request, so that nothing that later walks or prints one can fail."""

import math
from collections.abc import Mapping
from typing import Any

from .errors import PromptError

MAX_DEPTH = 64
MAX_VALUES = 200_000


def require_json(name: str, value: Any, is_strict: bool = True) -> None:
    """Unless `is_strict`, it is checked only for its size and its text, and may hold Python's or NumPy's values."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, str):
                _require_text(name, each)
            elif isinstance(each, int):
                if each.bit_length() > 1000:
                    raise PromptError(f"a number in {name} is too large")
            elif isinstance(each, list | tuple):
                inner += each
            elif isinstance(each, Mapping):
                if is_strict and not all(isinstance(key, str) for key in each):
                    raise PromptError(f"the keys in {name} must be text")
                inner += [*each, *each.values()]
            elif is_strict and not (each is None or (isinstance(each, float) and math.isfinite(each))):
                found = each if isinstance(each, float) else f"a {type(each).__name__}"
                raise PromptError(f"{name} may hold only JSON values, and not {found}")
            if count + len(inner) > MAX_VALUES:
                raise PromptError(f"{name} may hold at most {MAX_VALUES} keys and values")
        if not inner:
            return
        level, count = inner, count + len(inner)
    raise PromptError(f"{name} may be nested at most {MAX_DEPTH} deep")


def _require_text(name: str, text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise PromptError(f"{name} is not valid UTF-8") from None
