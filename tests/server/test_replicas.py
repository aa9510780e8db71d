"""Two CPU replicas on a local Ray cluster, which the command starts."""

import ipaddress
import itertools
import os
import signal
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.product.command import assert_refused, nibble

from .conftest import KEY
from .running import NAME, PATIENCE, REAL, Server, error_of, eventually

pytest.importorskip("ray")
ENGINE = "onnxruntime_ep_nibble.server.worker"


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # The thread has ended.
            found += [each for child in map(int, children.read_text().split()) for each in (child, *descendants(child))]
    return found


def command_of(pid):
    """Empty once it has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def engines(server):
    return [pid for pid in descendants(server.process.pid) if ENGINE in command_of(pid)]


def by_replica(server, name):
    families = text_string_to_metric_families(server.ask("/metrics").text)
    return {each.labels["replica"]: each.value for family in families for each in family.samples if each.name == name}


def running(server):
    return sorted(by_replica(server, "nibble_requests_running").values())


def complete(server, prompt, **fields):
    """The client's schema has no room for a chunk with no finish reason, so it is not strict here."""
    client = server.client.copy(_extra_kwargs={"_strict_response_validation": False})
    return client.completions.create(model=NAME, prompt=prompt, temperature=0, **fields)


def endless(server, prompt):
    """A stream that has begun."""
    stream = complete(server, prompt, max_tokens=32000, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    return stream


def check_answers(server, model):
    [expected] = model.generate(["Hello"], max_tokens=12, temperature=0)
    assert complete(server, "Hello", max_tokens=12).choices[0].text == expected.text
    assert (
        "".join(part.choices[0].text for part in complete(server, "Hello", max_tokens=12, stream=True)) == expected.text
    )
    assert server.chat("Hello", max_tokens=2).usage.completion_tokens and server.ask("/health").status == 200
    assert [each.id for each in server.client.models.list()] == [NAME]


def check_refusals(server):
    error_of(server.ask("/v1/models", Authorization=None), 401)
    error_of(server.ask("/metrics", Authorization="Bearer another"), 401)
    error_of(server.ask("/v1/models", Origin="http://page.test"), 403)
    error_of(server.ask("/v1/completions", "{"), 400)
    error_of(server.ask("/v1/completions", " " * 200_000), 413)
    error_of(server.ask("/-/routes"), 404)


def check_ports(server):
    processes, sockets = [server.process.pid, *descendants(server.process.pid)], set()
    for link in (link for pid in processes for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(os.readlink(link))
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    ours = [fields for table in tables for fields in map(str.split, table) if f"socket:[{fields[9]}]" in sockets]
    assert sum(fields[3] == "0A" for fields in ours) > 3  # So many listen.
    for fields in ours:
        words = bytes.fromhex(fields[1].partition(":")[0])
        address = ipaddress.ip_address(b"".join(struct.pack("!I", *word) for word in struct.iter_unpack("I", words)))
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, fields
    assert not [pid for pid in processes if "dashboard.py" in command_of(pid)]


def check_routing(server):
    for first in range(10, 14):
        prefix = [first] * 128
        before = by_replica(server, "nibble_prompt_tokens_total")
        *_, usage = (complete(server, [*prefix, last], max_tokens=1).usage for last in range(4))
        after = by_replica(server, "nibble_prompt_tokens_total")
        assert sum(after[name] > before[name] for name in after) == 1 and usage.prompt_tokens_details.cached_tokens
    with ExitStack() as streams:
        for last in range(8):
            streams.enter_context(endless(server, [*prefix, last]))
        assert min(running(server)) > 0 and sum(running(server)) == 8
    eventually(lambda: not any(by_replica(server, "nibble_cache_blocks_used").values()))


def survivor(first, second):
    """Reads both until one fails."""
    for stream, other in itertools.cycle([(first, second), (second, first)]):
        try:
            next(stream)
        except openai.APIError as error:
            assert error.code == "engine_stopped"
            return other


def check_a_death(server, victim):
    with endless(server, "one") as first, endless(server, "two") as second:
        assert running(server) == [1, 1]
        os.kill(victim, signal.SIGKILL)
        other = survivor(first, second)
        assert all(complete(server, "Hello", max_tokens=2).choices for _ in range(4))
        assert next(other) and sum(running(server)) == 1
    eventually(lambda: running(server) == [0, 0])


def test_two_replicas(served_folder, model):
    """One test, since a cluster is slow to start."""
    flags = ("--replicas=2", "--threads=1", "--option=accuracy_level=1", "--max-body-bytes=100000")
    with Server(REAL, served_folder, *flags, key=KEY) as server:
        assert len(server.log().splitlines()) == 1, server.log()
        check_answers(server, model)
        check_refusals(server)
        check_ports(server)
        check_routing(server)
        check_a_death(server, engines(server)[0])
        [parent, _] = [
            pid for pid in descendants(server.process.pid) if command_of(pid).startswith("ray::ServeReplica")
        ]
        check_a_death(server, parent)
        processes = descendants(server.process.pid)
        with complete(server, "Hello", max_tokens=500, stream=True, extra_body={"ignore_eos": True}) as stream:
            server.process.terminate()
            assert len(list(stream)) == 500
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log(), server.log()
        eventually(lambda: not any(map(command_of, processes)))


def test_a_device_with_a_number_is_refused(served_folder):
    assert_refused(nibble("serve", served_folder, "--port=0", "--replicas=2", "--device=cpu:0"), "with no number")
