import json

import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.export import export
from tests.models import tiny

from .running import REAL, SCRIPTED, Server

# Tools and reasoning as Qwen3 writes them.
TEMPLATE = """\
{%- if tools %}<s>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one as <tool_call>
{"name": ..., "arguments": ...}
</tool_call></s>{% endif %}
{%- for message in messages %}<s>{{ message.role }}
{% if message.content == 'raise' %}{{ raise_exception('the template refuses it') }}{% endif %}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<s>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""
KEY = "a key"


@pytest.fixture(scope="session")
def served_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    checkpoint = tiny.write_checkpoint(root / "checkpoint", max_position_embeddings=32768)
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "bos_token": "<s>"}))
    export(checkpoint, root / "export", float_type="f32")
    return root / "export"


@pytest.fixture(scope="session")
def model(served_folder):
    """The Python API, whose answers the server's must equal."""
    with nibble.load(served_folder, "cpu", threads=1, accuracy_level=1) as opened:
        yield opened


@pytest.fixture(scope="session")
def server(served_folder):
    with Server(REAL, served_folder, "--threads=1", "--option=accuracy_level=1", "--max-batch=8") as started:
        yield started
        assert "Unexpected" not in started.log() and "Traceback" not in started.log(), started.log()


@pytest.fixture(scope="session")
def scripted(served_folder):
    """It also has a key and small limits."""
    limits = ("--max-batch=2", "--max-queue=2", "--max-body-bytes=100000")
    allowed = ("--allow-host=Nibble.test", "--allow-origin=http://page.test:3000")
    with Server(SCRIPTED, served_folder, *limits, *allowed, key=KEY) as started:
        yield started
