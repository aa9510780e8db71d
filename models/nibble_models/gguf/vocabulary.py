"""Turns a GGUF file's vocabulary into a tokenizer that gives llama.cpp's tokens."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..config import Config
from ..errors import ModelError
from ..files import write_json
from .splitting import SPLITTINGS

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPACE = "\u2581"
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file can name only one token for each role, so llama.cpp also knows end tokens by their spelling.
# fmt: off
_END_SPELLINGS = (
    "<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<end_of_utterance>", "<|end|>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|endoftext|>",
    "<|end_of_text|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>",
    "<|file_sep|>",
)
# fmt: on
_END_SPELLINGS_OF_CONTROLS = ("</s>", "<PAD>", "[PAD]")  # In other vocabularies these are text, such as HTML.
_MAX_PIECE = 256  # SentencePiece's own limit is 16 characters, and the search for merges grows with its square.


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._kind = metadata.choice(f"{_PREFIX}model", ("gpt2", "llama", "gemma4"))
        self.guesses_words = self._kind == "gpt2" and not metadata.has(f"{_PREFIX}pre")  # As llama.cpp does then.
        if self._kind == "gpt2":
            if (name := str(metadata.values.get(f"{_PREFIX}pre", "default"))) not in SPLITTINGS:
                known = ", ".join(SPLITTINGS)
                raise ModelError(f"{metadata.path}: {_PREFIX}pre = {name!r:.80} is not supported, only {known}")
            self._splitting = SPLITTINGS[name]
        metadata.require(f"{_PREFIX}suppress_tokens", [])
        if self._kind == "gemma4":
            metadata.require(f"{_PREFIX}metaspace.prepend_scheme", "never")
        self.tokens = [text or f"[EMPTY_{id}]" for id, text in enumerate(self._list("tokens", str))]
        self._ids = {text: id for id, text in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            twice = next(text for id, text in enumerate(self.tokens) if self._ids[text] != id)
            raise ModelError(f"{metadata.path}: {_PREFIX}tokens has {twice[:40]!r} twice")
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL)
        self.bos, self.eos, self.pad = (self._id(role) for role in ("bos", "eos", "padding"))
        self.end_ids = self._end_ids()

    def write(self, folder: Path) -> None:
        """As the files that transformers reads. Its plainest class leaves the tokenizer as it is."""
        tokenizer = self._byte_level() if self._kind == "gpt2" else self._of_characters()
        controls = {id for id, kind in enumerate(self._types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
        controls |= {id for id in (*self.end_ids, self.bos) if id is not None}
        added = [id for id, kind in enumerate(self._types) if kind == TokenType.USER_DEFINED or id in controls]
        tokenizer.add_tokens([AddedToken(self.tokens[id], normalized=False, special=id in controls) for id in added])
        adds_bos = self._flag("add_bos_token", self._kind != "gpt2" or self._splitting.adds_bos)
        bos = self._added_id("bos", adds_bos or self._kind == "gemma4")
        ends = {"bos": bos, "eos": self._added_id("eos", self._flag("add_eos_token", False))}
        if special := [{"id": x, "ids": [id], "tokens": [self.tokens[id]]} for x, id in ends.items() if id is not None]:
            single = [x for x in ("bos", "$A", "eos") if ends.get(x, 0) is not None]
            tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        named = {"bos_token": self.bos, "eos_token": self.eos}
        settings: dict[str, Any] = {key: self.tokens[id] for key, id in named.items() if id is not None}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_json(folder / "tokenizer_config.json", settings | self._templates(bos))

    def _byte_level(self) -> Tokenizer:
        whole = self._splitting.prefers_whole_words
        tokenizer = Tokenizer(models.BPE(self._ids, self._stated_merges(), ignore_merges=whole))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_characters(self) -> Tokenizer:
        """SentencePiece's BPE. A character that the vocabulary lacks becomes its bytes."""
        is_gemma = self._kind == "gemma4"
        merges = self._stated_merges() if is_gemma else self._merges_by_score()
        tokenizer = Tokenizer(models.BPE(self._ids, merges, byte_fallback=True))
        if missing := [text for byte in range(256) if (text := f"<0x{byte:02X}>") not in self._ids]:
            raise ModelError(f"{self._metadata.path}: {_PREFIX}tokens lacks the byte {missing[0]}")
        has_prefix = not is_gemma and self._flag("add_space_prefix", True)
        prefix, strip = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", 1)]) if has_prefix else ([], [])
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        if is_gemma:
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer

    def _stated_merges(self) -> list[tuple[str, str]]:
        """But for those of added tokens, which the converter spells anew."""
        words = (text for text, kind in zip(self.tokens, self._types, strict=True) if kind == TokenType.NORMAL)
        if all(len(text) == 1 for text in words):  # The converter then leaves the key out.
            return []
        pairs = ((text[:at], text[at + 1 :]) for text in self._list("merges", str) if (at := text.find(" ", 1)) > 0)
        return [(a, b) for a, b in dict.fromkeys(pairs) if a in self._ids and b in self._ids and a + b in self._ids]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Any two tokens that make a third. Runs of spaces share one score, and grow from the left."""
        scores, ids = self._for_each_token("scores", int | float, 0), self._ids
        ranked = sorted(
            (-scores[id], id if text.strip(_SPACE) else -at, text[:at], text[at:])
            for id, text in enumerate(self.tokens)
            if len(text) <= _MAX_PIECE
            for at in range(1, len(text))
            if text[:at] in ids and text[at:] in ids
        )
        return [(left, right) for _, _, left, right in ranked]

    def _end_ids(self) -> list[int]:
        spelled = {text: self._ids[text] for text in _END_SPELLINGS if text in self._ids}
        ambiguous = {text: self._ids[text] for text in _END_SPELLINGS_OF_CONTROLS if text in self._ids}
        spelled |= {text: id for text, id in ambiguous.items() if self._types[id] == TokenType.CONTROL}
        found = [id for id in (*map(self._id, _END_ROLES), *spelled.values()) if id is not None]
        has_channels = {"<|return|>", "<|call|>"} <= spelled.keys() or {"<|flush|>", "<|calls|>"} <= spelled.keys()
        # With channels, <|end|> ends only one message of a reply.
        return [id for id in dict.fromkeys(found) if not (has_channels and self.tokens[id] == "<|end|>")]

    def _templates(self, bos: int | None) -> dict[str, Any]:
        """llama.cpp starts a chat with `bos` even where the template does not."""
        found = {}
        for key, text in self._metadata.values.items():
            if match := re.fullmatch(rf"{re.escape(_TEMPLATE)}(?:\.(.+))?", key):
                if not isinstance(text, str):
                    raise ModelError(f"{self._metadata.path}: {key} must be text")
                lacks_bos = bos is not None and "bos_token" not in text and self.tokens[bos] not in text
                found[match[1] or "default"] = "{{ bos_token }}" * lacks_bos + text
        if "tool_use" in found:
            found.setdefault("default", found["tool_use"])
        named = [{"name": name, "template": text} for name, text in found.items()]
        return {"chat_template": named if len(named) > 1 else found["default"]} if found.get("default") else {}

    def _id(self, role: str) -> int | None:
        key, defaults = f"{_PREFIX}{role}_token_id", {"bos": 1, "eos": 2} if self._kind == "llama" else {}
        id = self._metadata.values.get(key, defaults.get(role))
        if id in (None, -1, 2**32 - 1):
            return None
        if type(id) is not int or not 0 <= id < len(self.tokens):
            raise ModelError(f"{self._metadata.path}: {key} is {id!r}, outside the vocabulary of {len(self.tokens)}")
        return id

    def _added_id(self, role: str, is_added: bool) -> int | None:
        if is_added and self._id(role) is None:
            raise ModelError(f"{self._metadata.path}: {_PREFIX}{role}_token_id is missing, and every prompt needs it")
        return self._id(role) if is_added else None

    def _flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(_PREFIX + key) if self._metadata.has(_PREFIX + key) else default

    def _list(self, key: str, kind: Any) -> list[Any]:
        values = self._metadata.values.get(_PREFIX + key)
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise ModelError(f"{self._metadata.path}: {_PREFIX}{key} is missing, or is not a list of the right type")
        return values

    def _for_each_token(self, key: str, kind: Any, default: int) -> list[Any]:
        values = self._list(key, kind) if self._metadata.has(_PREFIX + key) else [default] * len(self.tokens)
        if len(values) != len(self.tokens):
            counts = f"{len(values)} values for {len(self.tokens)} tokens"
            raise ModelError(f"{self._metadata.path}: {_PREFIX}{key} has {counts}")
        return values
