"""Says which tokens a grammar allows next, through llguidance."""

import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from tokenizers import Tokenizer

from . import harmony, thinking
from .errors import PromptError
from .folder import Folder
from .tools import forms
from .vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 32
_STACK_BYTES = 64 << 20  # A level of a schema takes about 5 KB.
_STACK_LOCK = threading.Lock()
_Result = TypeVar("_Result")
_MARKERS = {*forms.MARKERS, *thinking.MARKERS, *harmony.MARKERS, *harmony.END_TOKENS}


class Matcher:
    """Follows one answer."""

    def __init__(self, matcher: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matcher, self._stop_tokens = matcher, stop_tokens

    def mask(self) -> NDArray[np.int32]:
        """Bit `token % 32` of word `token // 32` allows a token. End tokens are allowed where the answer may end."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        _require_no_error(self._matcher)
        if words[-1]:
            for token in self._stop_tokens:
                words[token // 32] |= 1 << token % 32
        if not words[:-1].any():
            raise PromptError("the grammar allows none of the model's tokens")
        return words[:-1].view(np.int32)

    def accept(self, token: int) -> None:
        if token not in self._stop_tokens:
            self._matcher.consume_token(token)
            _require_no_error(self._matcher)


class Grammars:
    """Of one model. A grammar is in llguidance's Lark."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, grammar: str, stop_tokens: Collection[int]) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), stop_tokens)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = _on_large_stack(lambda: LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))
        _require_no_error(matcher)
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            vocabulary = Vocabulary(Tokenizer.from_file(str(self._folder.path / "tokenizer.json")))
            tokens = TokenizerWrapper(_Tokens(vocabulary, self._folder.vocab_size))
            return LLTokenizer(tokens, slices=LLTokenizer.json_slices())
        except Exception as error:  # Neither library has an exception type of its own.
            raise PromptError(f"grammars cannot use the tokenizer in {self._folder.path}: {error}") from error


@lru_cache(_KEPT_GRAMMARS)
def require_enforceable(grammar: str) -> None:
    """It needs no tokenizer. A warning counts too, since it tells of a keyword that is not enforced."""
    _, messages = _on_large_stack(lambda: LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS))
    if faults := [message for message in messages if not message.startswith("no tokenizer")]:
        raise _unenforceable(faults[0])


def _on_large_stack(work: Callable[[], _Result]) -> _Result:
    """llguidance compiles by recursion, and an overflow would end the process."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


def _is_marker(token: int, vocabulary: Vocabulary) -> bool:
    """A grammar allows such a token only where it names it, and never as text."""
    return token in vocabulary.special or vocabulary.added.get(token) in _MARKERS


class _Tokens:
    """What llguidance asks of a tokenizer. Its end token is one of our own, alone in the mask's last word."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, count: int) -> None:
        self.eos_token_id = -(-count // 32) * 32
        texts = [b"" if _is_marker(token, vocabulary) else vocabulary.bytes_of(token) for token in range(count)]
        texts += [b""] * (self.eos_token_id + 1 - count)
        # This byte, which UTF-8 does not have, begins the tokens that are not text.
        self.tokens = [text if text[:1] not in b"\xff" else b"\xff<[%d]>" % id for id, text in enumerate(texts)]
        self._bytes = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Only a grammar that forces tokens would be held to this spelling, and ours force none."""
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _require_no_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _unenforceable(matcher.get_error())


def _unenforceable(message: str) -> PromptError:
    cause = re.sub(r"^at \d+\(\d+\): ", "", message.strip().partition("\n")[0])  # That place is in our grammar.
    return PromptError(f"the schema cannot be enforced: {cause:.300}")
