"""The sampling settings that a checkpoint recommends, and that its export keeps."""

from typing import Any

from .config import Config
from .errors import ModelError, PromptError
from .sampling import Sampler

# onnxruntime-genai refuses a `search` with any other, so min_p goes into the export's record.
GENAI_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")


def read_sampling(config: Config) -> dict[str, Any]:
    """Of a generation_config.json, or of genai's `search`. Without `do_sample`, a stated temperature asks for it."""
    stated = {key: config.values[key] for key in (*GENAI_KEYS, "min_p") if config.has(key)}
    samples = config.flag("do_sample") if config.has("do_sample") else "temperature" in stated
    stated["temperature"] = stated.get("temperature", 1.0) if samples else 0.0
    try:
        Sampler(**stated)
    except PromptError as error:
        raise ModelError(f"{config.path}: {error}") from error
    return stated


def as_search(sampling: dict[str, Any]) -> dict[str, Any]:
    """genai's defaults for the keys that are left out would limit the choice."""
    search = {key: value for key, value in sampling.items() if key in GENAI_KEYS}
    if sampling["temperature"] == 0:
        return {"do_sample": False} | {key: value for key, value in search.items() if key != "temperature"}
    return {"do_sample": True, "top_p": 1.0} | search | {"top_k": max(sampling.get("top_k", 0), 0)}
