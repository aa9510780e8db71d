"""A chat with a model. Answers go to standard output, and all else to standard error."""

import time

from nibble_models.chat import Chat, Message
from nibble_models.errors import ModelError
from nibble_models.generate import Decoder, generate
from nibble_models.sampling import Sampler

from .opening import find_folder, open_graph
from .shared import report


class Conversation:
    def __init__(self, model: str, device: str, options: dict[str, str], system: str | None) -> None:
        folder = find_folder(model, device)
        self._chat = Chat(folder.path)
        self._history: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._decoder = Decoder(open_graph(folder.graph, device, options), folder)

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
