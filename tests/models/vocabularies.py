"""Small tokenizers of the kinds that real models have, and random text for them."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PROSE = Path(__file__).with_name("prose.txt").read_text()
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|end|>"]
_WORDS = [
    *PROSE.split()[:60],
    "é",
    "猫",
    "🐀",
    "\n",
    "\n\n",
    "  ",
    "\t",
    "<",
    "|>",
    "{{ 1 }}",
    "\\udb00",
    "\U000f0000",
    "e\u0301",
]


def byte_level():
    """As Granite's, Qwen's and gpt-oss's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([PROSE, "猫猫猫é" * 50], trainer)
    tokenizer.add_special_tokens([*SPECIAL[:-1], AddedToken(SPECIAL[-1], rstrip=True, special=True)])
    return tokenizer


def byte_fallback():
    """As Mixtral's."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=tokens, show_progress=False)
    tokenizer.train_from_iterator(PROSE.splitlines(), trainer)
    tokenizer = Tokenizer(tokenizer.model)  # The bytes are in the vocabulary, and are not added tokens.
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def word_level():
    """Its vocabulary makes a control token of a whole word, and its normalizer makes one of other text."""
    words = dict.fromkeys([*SPECIAL, *PROSE.lower().split(), *"<|>/user"])
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(token, normalized=True, special=True) for token in SPECIAL])
    return tokenizer


KINDS = {kind.__name__: kind for kind in (byte_level, byte_fallback, word_level)}


def random_text(random, more=()):
    words = random.choices([*_WORDS, *more * 6], k=random.randrange(12))
    return "".join(word + random.choice(["", " "]) for word in words)
