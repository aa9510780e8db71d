"""Compares the exporter with transformers. Opt-in, since it needs torch: docs/models.md has the commands."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onnxruntime_ep_nibble
from nibble_models.chat import Chat
from nibble_models.hub import DEFAULT_MODEL, find_checkpoint, find_export
from tests.ops.reference import worst_row_error

from . import tiny
from .running import all_logits, plain_session

# Not a famous text, which the model could recite however it was rounded.
TEXT = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
SAME_WEIGHTS_TOLERANCE = 1e-3


def load(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


@torch.no_grad()
def round_weights(model):
    """Rounds every matrix but the routers as docs/models.md describes, sharing no code with the exporter."""
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and "router" not in name:
            blocks = weights.view(-1, 32)
            scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
            blocks.copy_((blocks / scale).nan_to_num().round().clamp(-8, 7) * scale)


def log_probabilities(logits):
    return torch.from_numpy(logits).double().log_softmax(-1).numpy()


def perplexity(logits, tokens):
    return np.exp(-log_probabilities(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean())


def report(title, found, expected):
    ours, theirs = log_probabilities(found), log_probabilities(expected)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
    agreement = (found.argmax(-1) == expected.argmax(-1)).mean()
    error = worst_row_error(found, expected)
    print(f"{title}: worst row error {error:.1e}, KL divergence {divergence:.1e}, same top token {agreement:.1%}")
    return error


def check_real_model(device):
    checkpoint, folder = find_checkpoint(DEFAULT_MODEL), find_export(DEFAULT_MODEL)
    chat = Chat(folder)
    theirs = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        [{"role": "user", "content": TEXT}], add_generation_prompt=True, return_dict=False
    )
    same_prompt = chat.encode(TEXT) == theirs
    print(f"Same tokens from the chat template: {same_prompt}")

    tokens = chat.tokenizer.encode(TEXT).ids
    open_session = plain_session if device is None else lambda model: onnxruntime_ep_nibble.session(model, device)
    found = all_logits(folder, tokens, open_session)
    model = load(checkpoint)
    original = logits_of(model, tokens)
    round_weights(model)
    error = report("Against the same int4 weights", found, logits_of(model, tokens))
    report("Against the original weights", found, original)
    ours, unrounded = perplexity(found, tokens), perplexity(original, tokens)
    print(f"Perplexity over {len(tokens)} tokens: {ours:.2f} exported, {unrounded:.2f} original")
    return same_prompt and error <= SAME_WEIGHTS_TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="run the export on this device of the plugin, not on plain ONNX Runtime")
    parser.add_argument("--write-tiny-answer", action="store_true", help=f"rewrite {tiny.ANSWER_FILE.name} instead")
    arguments = parser.parse_args()
    if not arguments.write_tiny_answer:
        return 0 if check_real_model(arguments.device) else 1
    with tempfile.TemporaryDirectory() as root:
        np.save(tiny.ANSWER_FILE, logits_of(load(tiny.write_checkpoint(Path(root, "tiny"))), tiny.TOKENS))
    return 0


if __name__ == "__main__":
    sys.exit(main())
