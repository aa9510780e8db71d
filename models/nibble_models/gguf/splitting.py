"""How each `tokenizer.ggml.pre` cuts a text into the words that byte-level BPE then merges."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the last one left.
    prefers_whole_words: bool = False  # A word that is a token is taken without merging.
    adds_bos: bool = False  # Unless the file says otherwise.


_ENDINGS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
# llama.cpp knows the case of ASCII letters only, and lets any other letter or mark count as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_IDEOGRAPHS = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# DeepSeek lists the letters that have a case.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}]"
_DEEPSEEK_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]"

_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo gigachat mellum trillion granite-docling": Splitting((_GPT2,)),
    "starcoder refact smollm command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 lfm2 midm-2.0": Splitting((_by_letters(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_DIGITS),)),
    "glm4 glm5": Splitting((_by_letters(_DIGITS),), True),
    "minicpm5": Splitting((_DIGITS, _by_letters(r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_by_case(_DIGITS, f"{_ENDINGS}?"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "deepseek-v3 joyai-llm": Splitting(_DEEPSEEK_V3),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_DEEPSEEK_PUNCTUATION}+", r"\s+\z", _IDEOGRAPHS, r"\p{N}+")
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
