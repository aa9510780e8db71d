"""A `nibble serve` for a benchmark, and a client that takes little time for each token."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httptools
from prometheus_client.parser import text_string_to_metric_families

HOST, NAME = "127.0.0.1", "bench"
_STOP_SECONDS = 10


@contextmanager
def started(folder: Path, flags: Sequence[str]) -> Iterator[int]:
    """Gives its port."""
    command = [sys.executable, "-m", "onnxruntime_ep_nibble", "serve", str(folder), f"--served-name={NAME}", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "NIBBLE_API_KEY"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    server = subprocess.Popen(
        [*command, f"--host={HOST}", "--port=0"], env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        assert server.stderr
        lines = []
        for line in server.stderr:
            if found := re.fullmatch(r"Serving .*:(\d+)/v1\n", line):
                break
            lines.append(line)
        else:
            raise RuntimeError(f"the server did not start: {''.join(lines[-1:]).strip()}")
        sys.stderr.writelines(lines)
        threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr, 1), daemon=True).start()
        yield int(found[1])
    finally:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def message(path: str, body: bytes | None = None) -> bytes:
    """A POST, or without a body a GET."""
    if body is None:
        return f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


class Response:
    """The methods that start with `on_` are for the parser."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader, self._parser = reader, httptools.HttpResponseParser(self)
        self.body, self.is_complete = bytearray(), False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_complete = True

    @property
    def status(self) -> int:
        return int(self._parser.get_status_code())

    async def read_more(self) -> None:
        if not (data := await self._reader.read(1 << 16)):
            raise ConnectionError("the server closed a connection before its response was complete")
        self._parser.feed_data(data)

    async def read_all(self) -> bytes:
        while not self.is_complete:
            await self.read_more()
        return bytes(self.body)


@asynccontextmanager
async def sent(port: int, data: bytes) -> AsyncIterator[Response]:
    """On a connection of its own. To leave early cancels the request."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(data)
        yield Response(reader)
    finally:
        writer.close()


async def metrics(port: int) -> dict[str, float]:
    """The values of a sample's labels follow its name, after spaces."""
    async with sent(port, message("/metrics")) as response:
        families = text_string_to_metric_families((await response.read_all()).decode())
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}
