"""Models without weights, which have each family's way to call tools and say what a test tells them to."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
from tokenizers import AddedToken, Tokenizer

from nibble_models.grammar import Grammars
from onnxruntime_ep_nibble.engine.answers import Answering, joined
from onnxruntime_ep_nibble.engine.events import Draw, Token
from onnxruntime_ep_nibble.engine.request import read_request

from .test_prompts import chat_of
from .vocabularies import byte_level

HELLO = [{"role": "user", "content": "Hello"}]
_TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}@{% endif %}<|end|>{% endfor %}<|user|>assistant\n"
)
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_PLAIN = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SEEK = [f"<{_BAR}tool▁{name}{_BAR}>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")]


def _calls(each, before="", after=""):
    loop = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{each}{{% endfor %}}"
    return _TURNS.replace("@", before + loop + after)


def _arguments(each):
    return f"{{% for key, value in f.arguments.items() %}}{each}{{% endfor %}}"


@dataclass(frozen=True)
class Family:
    template: str
    markers: list[str]
    # Calls of `weather` and of `clock`, as the family's models write them.
    reply: str


_WEATHER = '{"city": "Zürich \\"Süd\\"", "zip": "8001", "days": 2, "units": {"metric": true, "scale": ["C", null]}}'
_OBJECTS = f'{{"name": "weather", "arguments": {_WEATHER}}}', '{"name": "clock", "arguments": {}}'
_VALUES = {"city": 'Zürich "Süd"', "zip": "8001", "days": "2", "units": '{"metric": true, "scale": ["C", null]}'}
CALLS = [("weather", _WEATHER), ("clock", "{}")]


def _tagged(pattern):
    return "".join(pattern % item for item in _VALUES.items())


FAMILIES = {
    "qwen3": Family(
        _calls(f"<tool_call>\n{_OBJECT}\n</tool_call>"),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*_OBJECTS),
    ),
    "qwen3.5": Family(
        _calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _arguments(f"<parameter={{{{ key }}}}>\n{_PLAIN}\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        ["<tool_call>", "</tool_call>"],
        "<tool_call>\n<function=weather>\n"
        + _tagged("<parameter=%s>\n%s\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        _calls(
            "<tool_call>{{ f.name }}"
            + _arguments(f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{_PLAIN}</arg_value>")
            + "</tool_call>"
        ),
        ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "<tool_call>weather\n"
        + _tagged("<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n")
        + "</tool_call><tool_call>clock</tool_call>",
    ),
    "minimax": Family(
        _calls(
            '<invoke name="{{ f.name }}">'
            + _arguments(f'<parameter name="{{{{ key }}}}">{_PLAIN}</parameter>')
            + "</invoke>",
            "<minimax:tool_call>",
            "</minimax:tool_call>",
        ),
        ["<minimax:tool_call>", "</minimax:tool_call>"],
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + _tagged('<parameter name="%s">%s</parameter>\n')
        + '</invoke>\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
    ),
    "gemma": Family(
        _calls(
            "<|tool_call>call:{{ f.name ~ '{' }}"
            + _arguments("""{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}""" + _COMMA)
            + "}<tool_call|>"
        ),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"],
        '<|tool_call>call:weather{city:<|"|>Zürich "Süd"<|"|>,days:2,units:{metric:true,scale:[<|"|>C<|"|>,null]},'
        'zip:<|"|>8001<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    ),
    "lfm2": Family(
        _TURNS.replace("@", ""),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        '<|tool_call_start|>[weather(city="Zürich \\"Süd\\"", zip="8001", days=2, '
        'units={"metric": true, "scale": ["C", null]}), clock()]<|tool_call_end|>',
    ),
    "granite3": Family(
        "Call with <|tool_call|>" + _TURNS.replace("@", ""),
        ["<|tool_call|>"],
        "<|tool_call|>[{}, {}]".format(*_OBJECTS),
    ),
    "nemotron2": Family(
        _calls(_OBJECT + _COMMA, "<TOOLCALL>[", "]</TOOLCALL>"), [], "<TOOLCALL>[{}, {}]</TOOLCALL>".format(*_OBJECTS)
    ),
    "mixtral": Family(
        _calls("{{ raise_exception('id') if c.id | length != 9 }}" + _OBJECT + _COMMA, "[TOOL_CALLS] [", "]"),
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS] [{}, {}]".format(*_OBJECTS),
    ),
    "mistral": Family(
        _calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        f"[TOOL_CALLS]weather[ARGS]{_WEATHER}[TOOL_CALLS]clock[ARGS]{{}}",
    ),
    "deepseek": Family(
        _calls(f"{_SEEK[1]}{{{{ f.name + '{_SEEK[2]}' + f.arguments }}}}{_SEEK[3]}", _SEEK[0], _SEEK[4]),
        _SEEK,
        _SEEK[0] + "".join(f"{_SEEK[1]}{name}{_SEEK[2]}{text}{_SEEK[3]}" for name, text in CALLS) + _SEEK[4],
    ),
    "llama": Family(
        _calls(_OBJECT.replace('"arguments"', '"parameters"')),
        ["<|python_tag|>"],
        "<|python_tag|>" + _OBJECTS[0].replace('"arguments"', '"parameters"'),
    ),
    "gpt-oss": Family(
        "Reasoning: {{ reasoning_effort }} {{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} {{ m.thinking }} to=functions.{{ f.name }}"
        "<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}<|start|>assistant",
        [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "return", "call")],
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_WEATHER}",
    ),
}


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


_UNITS = {"metric": {"type": "boolean"}, "scale": {"type": "array", "items": {"enum": ["C", "F", None]}}}
_PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "units": {"type": "object", "properties": _UNITS},
}
TOOLS = [tool("weather", {"type": "object", "properties": _PROPERTIES, "required": ["city"]}), tool("clock")]


@cache
def _definition():
    return byte_level().to_str()


class Caller:
    def __init__(self, folder, template, markers=(), special=True):
        tokenizer = Tokenizer.from_str(_definition())
        tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
        self.chat = chat_of(folder, tokenizer, template, eos_token="</s>")
        self.end = tokenizer.token_to_id("</s>")
        self.folder = SimpleNamespace(
            path=folder, vocab_size=tokenizer.get_vocab_size() + 5, context_length=9000, stop_tokens=set(), sampling={}
        )
        self.grammars = Grammars(self.folder)

    def request(self, prompt=HELLO, **settings):
        return read_request(prompt, settings, self.folder, self.chat)

    def prompt(self, messages=HELLO, **settings):
        return self.chat.tokenizer.decode(self.request(messages, **settings).prompt, skip_special_tokens=False)

    def tokens(self, text):
        return self.chat.tokenizer.encode(text).ids if isinstance(text, str) else text

    def answer(self, request, text, is_cut=False):
        tokens, answering, pieces = self.tokens(text) + [self.end] * (not is_cut), Answering(request, self.chat), []
        for count, token in enumerate(tokens, 1):
            reason = "stop" if token in request.stop_tokens else "length" if count == len(tokens) else None
            pieces.append(answering.add(Token(Draw(token, 0.0, {}), reason)))
            if pieces[-1].finish_reason:
                break
        return joined(pieces)

    def allows(self, request, text):
        matcher = self.grammars.matcher(request.grammar, request.stop_tokens)
        for token in [*self.tokens(text), self.end]:
            if token not in _allowed(matcher):
                return False
            matcher.accept(token)
        return True

    def ramble(self, request, random):
        """Any tokens that the grammar allows, with a liking for those that end things."""
        matcher, tokens = self.grammars.matcher(request.grammar, request.stop_tokens), []
        texts = [self.chat.token_text(token) for token in range(self.folder.vocab_size)]
        weights = np.array([40.0 if text[:1] in '<"]}),[\n' else 1.0 for text in texts])
        endings = [self.chat.encode_text(text) for text in ("</parameter>", "</arg_value>", "</think>", '<|"|>')]
        planned = []
        while not tokens or tokens[-1] not in request.stop_tokens:
            allowed = _allowed(matcher)
            if not planned and len(allowed) > 200 and random.random() < 0.2:
                planned = list(endings[random.integers(len(endings))])
            if not (planned and planned[0] in allowed):
                planned = [int(random.choice(allowed, p=weights[allowed] / weights[allowed].sum()))]
            tokens.append(planned.pop(0))
            matcher.accept(tokens[-1])
            assert len(tokens) < 3000, self.chat.tokenizer.decode(tokens[:300], skip_special_tokens=False)
        return tokens[:-1]


def _allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))
