"""A chat with a model. Answers go to standard output, and all else to standard error."""

import time

import onnxruntime

from nibble_models.chat import Chat, Message
from nibble_models.errors import ModelError
from nibble_models.external import read_graph
from nibble_models.folder import Folder
from nibble_models.generate import Decoder, generate
from nibble_models.hub import find_export
from nibble_models.placement import describe_nodes
from nibble_models.sampling import Sampler

from .. import _choose, session
from .shared import report


class Conversation:
    def __init__(self, model: str, device: str, options: dict[str, str], system: str | None) -> None:
        # Fatal messages only: errors arrive as exceptions, and ONNX Runtime would warn on every run of the nodes that
        # it keeps, which the count below covers.
        onnxruntime.set_default_logger_severity(4)
        _, chosen = _choose(device)  # Before any download.
        folder = Folder.open(find_export(model))
        self._chat = Chat(folder.path)
        self._history: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        read_graph(folder.graph)
        loaded = session(folder.graph, device, **options)
        self._decoder = Decoder(loaded, folder)
        report(f"Device: {chosen.ep_metadata['name']} ({chosen.ep_name})")
        report(f"Nodes on Nibble: {describe_nodes(loaded) or 'none'}\n")

    def answer(self, message: str, sampler: Sampler, limit: int) -> None:
        try:
            message.encode()
        except UnicodeEncodeError:
            raise ModelError("the prompt is not valid UTF-8") from None
        decoder, answer = self._decoder, ""
        prompt = self._chat.encode(message, self._history)
        unread = decoder.resume(prompt)
        start = time.perf_counter()
        logits = decoder.feed(unread)
        prompt_read = time.perf_counter()
        for text in self._chat.decode(generate(decoder, logits, limit, sampler)):
            print(text, end="", flush=True)
            answer += text
        end = time.perf_counter()
        print(flush=True)
        self._history += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]

        report(f"\nPrompt: {_rate(len(unread), prompt_read - start)}")
        if steps := decoder.length - len(prompt):
            report(f"Answer: {_rate(steps, end - prompt_read)}")
        if steps + 1 == limit or decoder.length == decoder.folder.context_length:
            report("The answer reached --max-new-tokens or the end of the context, and may be cut short.")


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"
