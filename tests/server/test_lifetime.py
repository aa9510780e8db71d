"""How requests, the engine and the server end."""

import os
import signal
import socket
from contextlib import closing, suppress
from pathlib import Path

import openai
import pytest

from onnxruntime_ep_nibble.server.channel import Channel
from tests.product.command import assert_refused, nibble

from .running import PATIENCE, REAL, SCRIPTED, Server, error_of, eventually, say

ENDLESS = {"prompt": "Hi", "max_tokens": 32000, "ignore_eos": True}


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_waiting_choices(server, stream):
    before = server.metric("generated_tokens_total")
    with closing(server.send("/v1/completions", ENDLESS | {"stream": stream, "n": 10})):
        eventually(lambda: server.metric("requests_running") == 8)
        assert server.metric("requests_waiting") == 2 and 0 < server.metric("cache_usage_ratio") <= 1
    eventually(server.is_idle)
    assert server.metric("generated_tokens_total") - before < ENDLESS["max_tokens"]


def test_a_stop_string_ends_the_work_of_a_client_that_does_not_read(server):
    before = server.metric("generated_tokens_total")
    with closing(server.send("/v1/completions", ENDLESS | {"stream": True, "logit_bias": {87: 100}, "stop": "xx"})):
        eventually(lambda: server.metric("generated_tokens_total") > before and server.is_idle())
    assert server.metric("generated_tokens_total") - before < ENDLESS["max_tokens"]


def test_a_failure_touches_no_other_request(scripted):
    with scripted.chat("hold", stream=True):
        error_of(scripted.ask("/v1/completions", {"prompt": "refuse", "stream": True}), 400)
        assert "not finite" in error_of(scripted.ask("/v1/completions", {"prompt": ["hold", "fail"]}), 500)["message"]
        with pytest.raises(openai.APIError, match="not finite"):
            list(scripted.chat("fail", stream=True))
        assert scripted.chat(say("Fine")).choices[0].message.content == "Fine"
        eventually(lambda: scripted.metric("requests_running") == 1)
    eventually(scripted.is_idle)


def test_sigterm_lets_open_requests_finish(served_folder):
    with Server(REAL, served_folder, "--threads=1", "--max-batch=1") as server:
        engine, settings = server.engine_pid(), {"max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
        streams = [server.chat("Hi", **settings) for _ in range(2)]
        os.killpg(server.process.pid, signal.SIGTERM)  # As a service manager does.
        for chunks in map(list, streams):
            assert len(chunks) == 1001 and chunks[-1].choices[0].finish_reason == "length"
        assert server.process.wait(PATIENCE) == 0 and has_ended(engine), server.log()


@pytest.mark.parametrize("cause", ["signal 9", "the device is lost"])
def test_the_engines_end_fails_open_requests_and_the_server(served_folder, cause):
    with Server(SCRIPTED, served_folder, "--max-batch=4") as server:
        stream, whole = server.chat("hold", stream=True), server.send("/v1/completions", {"prompt": "hold"})
        eventually(lambda: server.metric("requests_running") == 2)
        if cause == "signal 9":
            os.kill(server.engine_pid(), signal.SIGKILL)
        else:
            error_of(server.ask("/v1/completions", {"prompt": "crash"}), 503)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        with closing(whole):
            assert whole.getresponse().status == 503
        with suppress(ConnectionError):
            error_of(server.ask("/health"), 503)
        assert server.process.wait(PATIENCE) == 1
        assert server.log().splitlines()[-1].startswith("error: the engine has stopped") and cause in server.log()


def test_the_engine_ends_with_its_parent(served_folder):
    with Server(SCRIPTED, served_folder, "--max-batch=1") as server, server.chat("hold", stream=True):
        engine = server.engine_pid()
        server.process.kill()
        eventually(lambda: has_ended(engine))


def test_the_address_is_checked_before_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(nibble("serve", "./missing", f"--port={taken.getsockname()[1]}"), "already in use")
    done = nibble("serve", "./missing", "--host=0.0.0.0", "--port=0", NIBBLE_API_KEY=None)
    assert done.returncode == 2 and "--no-api-key" in done.stderr


def test_an_error_while_the_engine_loads(served_folder):
    assert_refused(nibble("serve", served_folder, "--port=0", "--device=cpu", "--option=unheard=1"), "unheard")


def test_a_channel_never_waits_and_keeps_messages_whole():
    one, other = socket.socketpair()
    with one, other:
        sender, receiver, received = Channel(one), Channel(other), []
        messages = [bytes(size) for size in (0, 5 << 20, 1, 1 << 16)]
        for message in messages:
            sender.send(message)
        assert sender.unsent
        while sender.unsent:
            received += receiver.receive()
            sender.flush()
        one.close()
        assert received + receiver.receive() == messages
        with pytest.raises(EOFError):
            receiver.receive()
