"""How `nibble run` gets its messages: flags, files, pipes and a terminal."""

import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest

from nibble_models.chat import Chat
from nibble_models.export import export
from onnxruntime_ep_nibble import load
from onnxruntime_ep_nibble.cli import main, messages
from onnxruntime_ep_nibble.engine.model import Answer, Model
from tests.models import tiny

from .command import ROOT
from .test_run import plain_answer

FLAGS = ("--max-new-tokens=20", "--device=cpu", "--option=accuracy_level=0")


@pytest.fixture
def run(exported, capfd, tmp_path):
    def call(*flags, piped=b"", model=exported):
        (tmp_path / "stdin").write_bytes(piped)
        saved = os.dup(0)
        with (tmp_path / "stdin").open() as file:
            os.dup2(file.fileno(), 0)
        try:
            return main(["run", str(model), *FLAGS, *flags]), *capfd.readouterr()
        finally:
            os.dup2(saved, 0)
            os.close(saved)

    return call


@pytest.mark.parametrize("document", ["one\ntwo é\n", "\ufeffone\r\ntwo é"])
def test_piped_text_and_files_join_the_prompt_in_one_message(exported, run, tmp_path, document):
    (tmp_path / "file").write_bytes(document.encode())
    file = f"--file={tmp_path / 'file'}"
    for flags, piped, message in [
        (["--prompt=Why?"], document, "one\ntwo é\n\nWhy?"),
        (["--prompt=Why?", file], "", "one\ntwo é\n\nWhy?"),
        ([file], "", "one\ntwo é"),
        (["--prompt=Why?", file, file], "three", "one\ntwo é\n\none\ntwo é\n\nthree\n\nWhy?"),
    ]:
        status, out, err = run(*flags, piped=piped.encode())
        assert (status, out) == (0, plain_answer(exported, message) + "\n")
        assert f"Prompt: {len(message.encode()) + 7} tokens" in err


@pytest.mark.parametrize(("piped", "cause"), [("é".encode("utf-16"), "is not UTF-8"), (b"x" * 100, "has more than 99")])
def test_bad_piped_text_is_named(run, monkeypatch, piped, cause):
    monkeypatch.setattr(messages, "MAX_CHARACTERS", 99)
    status, _, err = run("--prompt=Hi", piped=piped)
    assert status == 1 and f"error: standard input {cause}" in err


def test_a_chat_remembers_its_turns_until_it_is_cleared(exported, run):
    system = [{"role": "system", "content": "Be brief."}]
    first = plain_answer(exported, "Hi", system)
    turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": first}]
    second, afresh = (plain_answer(exported, "And then?", history) for history in (system + turn, system))
    assert second != afresh
    status, out, _ = run("--system=Be brief.", piped="\ufeffHi\r\n\nAnd then?\n/clear\nAnd then?".encode())
    assert (status, out) == (0, f"{first}\n{second}\n{afresh}\n")


@pytest.mark.parametrize(
    ("turn", "cause"), [(b"x" * 800, "do not fit the model's context"), (b"\xff", "not valid UTF-8")]
)
def test_a_refused_turn_leaves_the_chat_as_it_was(run, turn, cause):
    status, out, err = run(piped=b"Hi\n" + turn + b"\nAnd then?\n")
    assert out == run(piped=b"Hi\nAnd then?\n")[1] and cause in err
    assert (status, err.splitlines()[-1]) == (1, "error: 1 of the messages could not be answered")


def test_a_token_that_the_model_lacks_is_refused(exported, run, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    (folder / "added_tokens.json").write_text(json.dumps({"novel": tiny.VOCAB}))
    status, _, err = run("--prompt=novel", model=folder)
    assert status == 1 and "token 258 is outside the model's vocabulary" in err


def test_the_tokenizer_s_end_token_stops_a_stored_folder(run, tmp_path):
    folder = shutil.copytree(tiny.FORMAT_1, tmp_path / "copy")
    chat, flags = Chat(folder), ("--prompt=Hi", "--repetition-penalty=9")
    [answer] = load(folder, "cpu").generate([[{"role": "user", "content": "Hi"}]], max_tokens=9, repetition_penalty=9)
    tokens = answer.token_ids
    last = next(token for token in tokens if token != tokens[0])
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": chat.tokenizer.id_to_token(last)}))
    assert run(*flags, model=folder)[1] == chat.tokenizer.decode(tokens[: tokens.index(last)]) + "\n"


def test_reasoning_is_shown_apart_and_is_not_remembered(run, monkeypatch):
    prompts = []

    def answer(model, request, _on_progress):
        prompts.append(model._chat.tokenizer.decode(request.prompt))
        yield from (Answer(reasoning="mus"), Answer(reasoning="ing"), Answer("seven", finish_reason="stop"))

    monkeypatch.setattr(Model, "_answer", answer)
    _, out, err = run(piped=b"Hi\nHo\n")
    assert out == "seven\nseven\n" and "Reasoning:\nmusing\n" in err
    assert prompts[1] == "user:Hiassistant:sevenuser:Ho>"


class Terminal:
    def __init__(self, *arguments):
        self._keyboard, screen = pty.openpty()
        # `setsid` makes the terminal the program's own, and `env` undoes a background job's deafness to Ctrl-C.
        command = ["setsid", "--ctty", "env", "--default-signal=INT", sys.executable, "-m", "onnxruntime_ep_nibble"]
        variables = {"PYTHONPATH": f"{ROOT}/python:{ROOT}/models", "PROMPT_TOOLKIT_NO_CPR": "1", "TERM": "xterm"}
        self.process = subprocess.Popen(
            [*command, *arguments], stdin=screen, stdout=screen, stderr=screen, env=os.environ | variables
        )
        os.close(screen)
        self._unread = ""

    def send(self, keys, awaited):
        """Returns the match of the pattern `awaited` in what is shown next."""
        os.write(self._keyboard, keys.encode())
        deadline = time.monotonic() + 120
        while not (match := re.search(awaited, self._unread, re.DOTALL)):
            assert select.select([self._keyboard], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            self._unread += os.read(self._keyboard, 1 << 16).decode(errors="replace")
        self._unread = self._unread[match.end() :]
        return match

    def ask(self, keys):
        """The number of tokens that were read."""
        return int(self.send(keys + "\r", rf"Prompt: (\d+) tokens.*?{READY}")[1])


READY = "\x1b\\[\\?2004h.*?>"  # The editor asks for pastes to be marked, and then shows its prompt.


@pytest.fixture
def terminal(tmp_path):
    started = []

    def start(limit):
        export(
            tiny.write_checkpoint(tmp_path / "checkpoint", max_position_embeddings=10**5, eos_token_id=None),
            tmp_path / "out",
        )
        started.append(
            Terminal(
                "run", tmp_path / "out", "--device=cpu", "--threads=1", "--temperature=9", f"--max-new-tokens={limit}"
            )
        )
        started[0].send("", READY)
        return started[0]

    yield start
    started[0].process.kill()
    started[0].process.wait()


def test_the_keyboard_edits_lines_and_a_paste_is_one_message(terminal):
    screen = terminal(1)
    for keys, characters in [("xyz\x7f\x1b[D\x7f", 1), ("a\x1b\rb", 3), ("\x1b[200~c\rd\re\x1b[201~", 5)]:
        assert screen.ask(keys) in (characters + 7, characters + 1)  # The second, if "user:" is still in the cache.
        screen.send("/clear\r", f"starts over.*?{READY}")
    screen.send("dropped\x03", READY)
    screen.send("x" * 600 + "\r", rf"Reading the prompt.*512/607.*Prompt: 607 tokens.*?{READY}")
    screen.send("\x04", "")
    assert screen.process.wait(60) == 0


def test_ctrl_c_ends_an_answer_and_sigterm_the_chat(terminal):
    screen = terminal(90_000)
    for _ in range(2):
        screen.send("Hi\r", "2004l.{300}")
        screen.send("\x03", f"Answer: .*Stopped.*?{READY}")
    screen.process.send_signal(signal.SIGTERM)
    screen.send("", "error: interrupted")
    assert screen.process.wait(60) == 130
