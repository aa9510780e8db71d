"""The server with an engine that does what a prompt says, which a model of random weights cannot be told to."""

import itertools
import re
import sys
import time

from tokenizers import Tokenizer

from nibble_models.errors import ModelError, PromptError
from onnxruntime_ep_nibble import cli
from onnxruntime_ep_nibble.cli import serve
from onnxruntime_ep_nibble.engine.events import Counts, Draw, Failure, Progress, Token


class Scripted:
    """To "say:HEX." it answers with that text. To "hold", "fail" or "crash" it writes one token, then does so."""

    max_length = 4096

    def __init__(self, folder, device, threads, options, wishes):
        self._tokenizer, self._scripts = Tokenizer.from_file(str(folder.path / "tokenizer.json")), {}
        self.max_batch = wishes.max_batch

    @property
    def is_busy(self):
        return bool(self._scripts)

    def counts(self):
        return Counts(running=len(self._scripts))

    def submit(self, key, request):
        self._scripts[key] = self._script(request)

    def cancel(self, key):
        self._scripts.pop(key, None)

    def step(self):
        events = [(key, event) for key, script in self._scripts.items() if (event := next(script, None))]
        if not events:
            time.sleep(0.01)
        return events

    def _script(self, request):
        prompt = self._tokenizer.decode(request.prompt)
        if "refuse" in prompt:
            yield Failure(PromptError("the engine refuses it"))
            return
        yield Progress(0)
        if said := re.findall(r"say:(\w*)\.", prompt):
            tokens = self._tokenizer.encode(bytes.fromhex(said[-1]).decode()).ids
            yield from (Token(Draw(token, -1.0, {}), None) for token in tokens)
            yield Token(Draw(min(request.stop_tokens), -1.0, {}), "stop")
            return
        token = Draw(self._tokenizer.token_to_id("x"), -1.0, {})
        yield Token(token, None)
        if "crash" in prompt:
            raise ModelError("the device is lost")
        if "fail" in prompt:
            yield Failure(ModelError("the logits are not finite"))
        elif "hold" not in prompt:
            yield from itertools.repeat(Token(token, None), request.max_tokens - 2)
            yield Token(token, "length")


def main():
    serve.open_engine = Scripted
    sys.exit(cli.main())
