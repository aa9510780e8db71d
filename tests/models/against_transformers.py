"""Compares a real model's export with transformers. Opt-in, since it needs torch: docs/models.md has the commands."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onnxruntime_ep_nibble
from nibble_models.chat import Chat
from nibble_models.hub import DEFAULT_MODEL, find_checkpoint, find_export
from nibble_models.tokenizer import copy_tokenizer
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from .running import all_logits, export_f32, plain_session

# Not a famous text, which the model could recite however it was rounded.
PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
MANUAL = "\n".join(topics[name] for name in ("execmodel", "assignment", "function"))
MAX_TOKENS = 2048
SAME_WEIGHTS_TOLERANCE = 1e-3
# Of the divergence that int4 weights add, what int8 activations may add and still be the default.
INT8_SHARE = 0.1


def load(checkpoint, kind=AutoModelForCausalLM):
    model, loading = kind.from_pretrained(checkpoint, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@torch.no_grad()
def plainly_rounded(checkpoint):
    """Every matrix but the routers, as onnxruntime-genai's builder rounds: a block's largest weight sets its scale."""
    model = load(checkpoint)
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and "router" not in name:
            blocks = weights.view(-1, 32)
            scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
            blocks.copy_((blocks / scale).nan_to_num().round().clamp(-8, 7) * scale)
    return model


def log_probabilities(logits):
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def divergence(logits, original):
    ours, theirs = log_probabilities(logits), log_probabilities(original)
    return (np.exp(theirs) * (theirs - ours)).sum(-1).mean()


def report(title, logits, original, tokens):
    """Prints how far `logits` are from the original model's, and returns their perplexity."""
    perplexity = np.exp(-log_probabilities(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean(dtype=float))
    agreement = (logits.argmax(-1) == original.argmax(-1)).mean()
    distance = f"KL divergence {divergence(logits, original):.4f}, same top token {agreement:.1%}"
    print(f"  {title}: perplexity {perplexity:.2f}, {distance}")
    return perplexity


def int8_is_close(logits, exported, original, tokens):
    report("Export with int8 activations", logits, original, tokens)
    added = divergence(logits, exported)
    print(f"  KL divergence of int8 activations from f32 ones: {added:.4f}")
    return added < INT8_SHARE * divergence(exported, original)


def check(name, device, short, folder):
    """For a model whose every layer has attention. `folder` gets its export in f32."""
    export_f32(checkpoint := find_checkpoint(name), folder)
    chat = Chat(folder)
    theirs = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        [{"role": "user", "content": PROSE}], add_generation_prompt=True, return_dict=False
    )
    passed = chat.encode(PROSE) == theirs
    print(f"Same tokens from the chat template: {passed}")

    def on_texts(model):
        return [logits_of(model, tokens) for tokens in texts]

    texts = [chat.tokenizer.encode(text).ids[:MAX_TOKENS] for text in ([PROSE] if short else [PROSE, MANUAL])]
    open_session = plain_session if device is None else partial(onnxruntime_ep_nibble.session, device=device)
    exported = [all_logits(folder, tokens, open_session) for tokens in texts]
    originals, plains = on_texts(load(checkpoint)), on_texts(rounded := plainly_rounded(checkpoint))
    rounded.save_pretrained(saved := folder.with_name("rounded"))
    copy_tokenizer(checkpoint, saved)
    export_f32(saved, exact := folder.with_name("exact"), bits=8)  # Which hold those weights exactly.
    error = worst_row_error(all_logits(exact, texts[0], open_session), plains[0])
    print(f"Against transformers with the same int4 weights: worst row error {error:.1e}")
    for tokens, original, plain, ours in zip(texts, originals, plains, exported, strict=True):
        print(f"{len(tokens)} tokens")
        report("Unquantized", original, original, tokens)
        passed &= report("Plain rounding", plain, original, tokens) > report("Export", ours, original, tokens)
        report(
            "Export in f16", all_logits(find_export(name), tokens, open_session).astype(np.float32), original, tokens
        )
        if device == "cpu":
            int8 = all_logits(folder, tokens, partial(open_session, accuracy_level=4))
            passed &= int8_is_close(int8, ours, original, tokens)
    return passed and error <= SAME_WEIGHTS_TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="run the export on this device of the plugin, not on plain ONNX Runtime")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--short", action="store_true", help="take only the first text")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        sys.exit(0 if check(given.model, given.device, given.short, Path(root, "f32")) else 1)
