"""Reads text however it was saved, and writes folders all or nothing."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ModelError(f"{folder} already exists: remove it, or choose another folder")


@contextmanager
def new_folder(destination: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the name `destination` only once the block has succeeded."""
    destination = destination.resolve()
    if not replace:
        require_vacant(destination)
    # A fixed name, so that the next attempt clears what a killed one left.
    staging = destination.with_name(f".{destination.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    with _opened(staging) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ModelError(f"another process is writing {destination}") from None
        try:
            for leftover in staging.iterdir():
                leftover.unlink()
            yield staging
            # Otherwise a power cut could leave the final name on files that never reached the disk.
            for path in (*staging.iterdir(), staging):
                with _opened(path) as descriptor:
                    os.fsync(descriptor)
            if replace:
                _replace(destination, staging)
            else:
                staging.rename(destination)  # Fails rather than replace a folder that has been filled meanwhile.
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise


def _replace(destination: Path, staging: Path) -> None:
    """The old folder is deleted only once the new one has its name."""
    old = destination.with_name(f".{destination.name}.replaced")
    try:
        if destination.exists():
            shutil.rmtree(old, ignore_errors=True)
            destination.rename(old)
        staging.rename(destination)
    except BaseException:
        if old.exists() and not destination.exists():
            old.rename(destination)
        raise
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
