"""Continues a text in onnxruntime-genai (from PyPI), with Nibble's kernels in place of ONNX Runtime's.

python examples/genai.py EXPORTED_FOLDER "The capital of France is"
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported.

import onnxruntime_genai as genai

import onnxruntime_ep_nibble as nibble

folder, text = sys.argv[1:]

# onnxruntime-genai loads a library from a few places only, and the model's folder is one.
plugin = Path(nibble.get_library_path())
for library in plugin.parent.glob("lib*nibble*.so"):
    copy = Path(folder, library.name)
    copy.unlink(missing_ok=True)  # Writing over it would crash a process that has it loaded.
    shutil.copy(library, copy)

config = genai.Config(folder)
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"custom_ops_library": plugin.name}}}}))
model = genai.Model(config)
tokenizer = genai.Tokenizer(model)
prompt = tokenizer.encode(text)

parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=len(prompt) + 16)
generator = genai.Generator(model, parameters)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
