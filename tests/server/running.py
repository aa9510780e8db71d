"""Starts a server as a user would, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.product.command import ROOT

NAME = "tiny"
REAL = ("-m", "onnxruntime_ep_nibble")
SCRIPTED = ("-c", "from tests.server.scripted import main; main()")
PATIENCE = 120  # Seconds. Only a test that fails waits so long.


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def user(content):
    return [{"role": "user", "content": content}]


def say(text):
    """A prompt that has the scripted engine answer with `text`."""
    return f"say:{text.encode().hex()}."


class Server:
    def __init__(self, program, folder, *flags, key=None):
        self._log, self.key = tempfile.NamedTemporaryFile(), key  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if name != "NIBBLE_API_KEY"}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "python", ROOT / "models"]))
        self.process = subprocess.Popen(
            [sys.executable, *program, "serve", folder, "--port=0", f"--served-name={NAME}", "--device=cpu", *flags],
            env=environment | ({"NIBBLE_API_KEY": key} if key else {}),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        eventually(lambda: "/v1\n" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1", self.log())[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
            _strict_response_validation=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log(self):
        return Path(self._log.name).read_text()

    def engine_pid(self):
        [child] = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(child)

    def chat(self, content, **fields):
        return self.client.chat.completions.create(model=NAME, messages=user(content), **fields)

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, with the response unread. A header of None is left out."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            json.dumps(body) if isinstance(body, dict) else body,
            {name: value for name, value in headers.items() if value is not None},
        )
        return connection

    def ask(self, *arguments, **headers):
        """The response, with its `text`."""
        connection = self.send(*arguments, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        [value] = [sample.value for family in families for sample in family.samples if sample.name == f"nibble_{name}"]
        return value

    def is_idle(self):
        return not any(map(self.metric, ("requests_running", "requests_waiting", "cache_blocks_used")))


def error_of(response, status):
    error = json.loads(response.text).get("error")
    assert response.status == status and set(error) == {"message", "type", "param", "code"}, response.text
    return error
