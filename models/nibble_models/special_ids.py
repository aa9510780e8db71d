"""The token ids that an export records for generation."""

from .chat import Chat
from .config import Config
from .errors import ModelError
from .families import family_of

GENERATION_FILE = "generation_config.json"


def read_special_ids(
    config: Config, generation: Config | None, chat: Chat, vocab_size: int
) -> dict[str, int | list[int]]:
    """As onnxruntime-genai names them. generation_config.json overrides config.json, as in transformers."""
    family = family_of(config)
    sources = [*([generation] if generation else []), family.complete(config)]

    def stated(key: str, source: Config) -> list[int]:
        ids = source.token_ids(key) if source.has(key) else []
        # Two kinds of id mean that there is no such token: -1, and a default that was saved with a smaller vocabulary.
        ids = [id for id in ids if id != -1 and (id < vocab_size or id != family.defaults.get(key))]
        if wrong := [id for id in ids if not 0 <= id < vocab_size]:
            raise ModelError(f"{source.path}: {key} has {wrong[0]}, outside the model's vocabulary of {vocab_size}")
        return ids

    def first_stated(key: str) -> list[int]:
        return next(filter(None, (stated(key, source) for source in sources)), [])

    # An end token that generation_config.json has overridden still ends an answer, if it has no text to show.
    overridden = config.token_ids("eos_token_id") if config.has("eos_token_id") else []
    added = chat.tokenizer.get_added_tokens_decoder()
    others = [id for id in overridden if id in added and added[id].special] + chat.end_tokens
    stops = list(dict.fromkeys(first_stated("eos_token_id") + [id for id in others if id < vocab_size]))
    firsts = {key: (first_stated(key) or stops or [0])[0] for key in ("bos_token_id", "pad_token_id")}
    return {"eos_token_id": stops, **firsts}
