"""How much of the host's memory this process may still use."""

import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By a control group's controllers: its mount, its files of the limit and the use, and the prefix of its statistics.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes(root: Path = Path("/")) -> int:
    """The least that the machine, control groups and a limit on address space leave. File caches count as free."""
    rooms = [_entry(root / "proc/meminfo", "MemAvailable") << 10, *_rooms_in_groups(root)]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(limit - (_entry(root / "proc/self/status", "VmSize") << 10))
    return max(min(rooms), 0)


def _rooms_in_groups(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        for name in _VERSIONS.keys() & controllers.split(","):
            mount, limit, use, prefix = _VERSIONS[name]
            own = Path(path.lstrip("/"))
            # A container may see its own group at the top of the mount, and no other.
            for group in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
                    room = int((group / limit).read_text()) - int((group / use).read_text())
                    with suppress(OSError, ValueError):
                        room += sum(_entry(group / "memory.stat", f"{prefix}{a}_file") for a in ("active", "inactive"))
                    yield room


def _entry(file: Path, name: str) -> int:
    if found := re.search(rf"^{name}:?\s+(\d+)", file.read_text(), re.MULTILINE):
        return int(found[1])
    raise ValueError(f"{file} has no {name}")
