"""Which parts of the source may know of which."""

import hashlib
import re

import pytest

from .command import ROOT, output, python


def test_the_generated_bindings_are_those_of_the_headers():
    headers = b"".join(path.read_bytes() for path in sorted(ROOT.glob("kernels/include/*.h")))
    bindings = (ROOT / "src/backend/abi.rs").read_text()
    assert hashlib.sha256(headers).hexdigest()[:16] in bindings, "run src/backend/generate.sh"


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("src/program", r"\b(cpu|gpu|ort|devices)::"),
        ("src/ops", r"\b(cpu|gpu|ort|devices|program)::"),
        ("src/backend", r"\b(cpu|gpu|ort|ops|program)::"),
        ("models", r"onnxruntime_ep_nibble"),
        ("python/onnxruntime_ep_nibble/engine", r"from \.\.(server|cli)\b"),
        ("python/onnxruntime_ep_nibble/server", r"from \.\.cli\b"),
    ],
)
def test_a_layer_names_none_above_or_beside_it(folder, forbidden):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".rs", ".py") and path.stem != "tests"]
    assert sources and not [str(path) for path in sources if re.search(forbidden, path.read_text())]


def test_the_engines_process_imports_no_http_or_template_library():
    modules = (
        "onnxruntime_ep_nibble.server.worker, onnxruntime_ep_nibble.cli.serve, onnxruntime_ep_nibble.engine.loading"
    )
    loaded = set(output(python("-c", f"import sys, {modules}; print(*sys.modules)")).split())
    assert "onnxruntime" in loaded and not loaded & {"starlette", "uvicorn", "pydantic", "transformers", "jinja2"}
