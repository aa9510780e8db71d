"""Reads text however it was saved, and checks the names that one file gives another."""

import json
from pathlib import Path, PurePath
from typing import Any

from .errors import ModelError


def read_text(path: Path) -> str:
    """UTF-8 text without its byte-order mark, and with LF line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_inside(name: str, source: Path) -> str:
    """Returns `name`, by which the file `source` refers to another in its folder."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ModelError(f"{source} names a file outside its folder: {name}")
    return name
