"""Puts an export into its folder, whole or not at all, and harms nothing else that is there."""

import fcntl
import filecmp
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .checksum import checksum
from .errors import ModelError
from .files import write_json
from .folder import FORMAT_VERSION, RECORD_FILE
from .record import Files, recorded_files

# A fixed name, so that the next attempt clears what a killed one left.
_STAGING = ".nibble-partial"


def require_destination(destination: Path, overwrite: bool = False) -> None:
    """It must be absent or empty or, with `overwrite`, hold an export."""
    if not destination.exists() or (destination.is_dir() and set(os.listdir(destination)) <= {_STAGING}):
        return
    if not overwrite:
        is_export = (destination / RECORD_FILE).is_file()
        advice = "pass --overwrite to replace the export in it" if is_export else "choose a new or an empty folder"
        raise ModelError(f"{destination} already exists: {advice}")
    if not (destination / RECORD_FILE).is_file():
        raise ModelError(f"{destination} is not an exported model, and only those are overwritten")
    recorded_files(destination)


@contextmanager
def new_export(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a hidden folder to fill, whose files reach `destination` only once the block has succeeded."""
    destination = destination.resolve()
    require_destination(destination, overwrite)
    # Within a folder that exists, which may be a mount point or lie in one that is read-only.
    staging = (
        destination / _STAGING if destination.exists() else destination.with_name(f".{destination.name}{_STAGING}")
    )
    staging.mkdir(parents=True, exist_ok=True)
    with _opened(staging, os.O_NOFOLLOW) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ModelError(f"another process is writing {destination}") from None
        try:
            new, old = staging / "new", staging / "old"
            for part in (new, old):
                shutil.rmtree(part, ignore_errors=True)
                part.mkdir()
            yield new
            # Otherwise a power cut could leave the final names on files that never reached the disk.
            _sync(*new.rglob("*"), new)
            if destination.exists():
                _exchange(destination, new, old, overwrite)
            else:
                new.rename(destination)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(destination: Path, new: Path, old: Path, overwrite: bool) -> None:
    """Moves the earlier export's files to `old`, and those of `new` in their place. The folder is looked at afresh."""
    record, arriving = destination / RECORD_FILE, recorded_files(new)
    earlier = recorded_files(destination) if overwrite and record.exists() else {}
    _require_room(destination, [*arriving, RECORD_FILE], [*earlier, RECORD_FILE] if earlier else [])
    leaving = [name for name in earlier if (destination / name).is_file() or (destination / name).is_symlink()]
    kept = {name: _backup_path(destination / name) for name in leaving if _is_edited(name, destination, new, earlier)}
    for name in set(leaving) & set(arriving):
        if not (destination / name).is_symlink():
            shutil.copymode(destination / name, new / name)

    # While this stands in for the record, the folder does not open, and the next export may replace both sets of files.
    notice = old / "unfinished.json"
    write_json(notice, {"format_version": FORMAT_VERSION, "unfinished": True, "files": arriving | earlier})
    if earlier:
        shutil.copy2(record, old / RECORD_FILE)
        shutil.copymode(record, new / RECORD_FILE)
    _sync(notice)
    moves = [(destination / name, kept.get(name, old / name)) for name in leaving]
    moves += [(new / name, destination / name) for name in arriving]
    try:
        notice.replace(record)
        _move_all(moves)
    except BaseException:
        if earlier:
            (old / RECORD_FILE).replace(record)
        else:
            record.unlink(missing_ok=True)
        raise
    (new / RECORD_FILE).replace(record)
    _sync(destination)
    for name, path in kept.items():
        print(f"{name} may have been edited since the last export, and is kept as {path}", file=sys.stderr)


def _require_room(destination: Path, arriving: list[str], leaving: list[str]) -> None:
    for name in (*arriving, *leaving):
        path = destination / name
        if path.parent.is_symlink():
            raise ModelError(f"{path.parent} is a link, which an export does not write through")
        if name in arriving and (path.is_dir() or (name not in leaving and os.path.lexists(path))):
            raise ModelError(f"{path} was not written by Nibble, and the export has a file of that name: move it away")


def _is_edited(name: str, destination: Path, new: Path, earlier: Files) -> bool:
    """Whether replacing the file could lose something of the user's."""
    path = destination / name
    if earlier[name] is None or not path.is_file():
        return False
    is_repeated = (new / name).is_file() and filecmp.cmp(path, new / name, shallow=False)
    return not is_repeated and checksum(path) != earlier[name]


def _backup_path(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """A failure or an interruption moves everything back."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _sync(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
