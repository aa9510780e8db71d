"""A file's checksum, which shows damage and mix-ups. It is no defence against forgery."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from xxhash import xxh3_128

# Part of the folder's format: the checksum is the XXH3-128 of the XXH3-128 of each piece of this size.
_PIECE_BYTES = 64 << 20
_READ_BYTES = 4 << 20


def checksum(path: Path) -> str:
    """The pieces are read in parallel, since every load waits for this."""
    starts = range(0, path.stat().st_size, _PIECE_BYTES)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return xxh3_128(b"".join(pool.map(partial(_digest_piece, path), starts))).hexdigest()


def _digest_piece(path: Path, start: int) -> bytes:
    digest, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()
