"""The forms in which models write tool calls."""

import re
from dataclasses import astuple, dataclass, replace
from enum import Enum, auto
from functools import cached_property

MARKER = re.compile(r"(<[^<>\n]*>?|\[[A-Z_]+\])")  # What a vocabulary may have as one token.


class Syntax(Enum):
    OBJECT = auto()  # A call is one JSON object, with the name and the arguments.
    JSON = auto()  # The arguments are one.
    TAGS = auto()  # Strings have no quotes, so only the schema tells "1" from 1.
    LITERALS = auto()  # As JSON's members, but keys have no quotes, and values may be Python's.


@dataclass(frozen=True)
class Form:
    """A block is `opening start call (between call)* end closing`. A line break stands for any white space, or none."""

    syntax: Syntax
    opening: str
    closing: str = ""
    start: str = ""
    between: str | None = None  # None if each call has a block of its own.
    end: str = ""
    # A call is `before_name NAME after_name ARGUMENTS after_call`.
    before_name: str = ""
    after_name: str = ""
    after_call: str = ""
    # An argument is `before_key KEY after_key VALUE after_value`.
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    padding: str = ""  # On both sides of a value in tags.
    quote: str = ""  # A string's, in place of JSON's. Nothing is escaped within it.
    id_marker: str = ""  # An id may follow the name.
    arguments_key: str = "arguments"
    misspellings: tuple[str, ...] = ()  # Of the opening, as text. Models that write those need a grammar for the rest.
    bare_start: str = ""  # A reply that begins with it may be a block without its opening.
    hands_over: str = ""  # The token by which the model asks for the results.

    @cached_property
    def markers(self) -> list[str]:
        texts = [text for text in astuple(self) if isinstance(text, str)]
        return sorted({marker for text in texts for marker in MARKER.findall(text)})


HARMONY = Form(Syntax.JSON, "<|channel|>", "<|end|>", before_name="to=functions.")  # As `Channels` rewrites it.
_JSON_IN_TAGS = Form(Syntax.OBJECT, "<tool_call>", "</tool_call>", start="\n", end="\n")
_LIST = Form(Syntax.OBJECT, "", start="[", between=",\n", end="]")
_GRANITE = replace(_LIST, opening="<|tool_call|>", misspellings=("<tool_call>", "<function_call>"), bare_start="[")
_XML = Form(
    Syntax.TAGS,
    "<tool_call>",
    "</tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    after_call="</function>\n",
    before_key="<parameter=",
    after_key=">",
    after_value="</parameter>\n",
    padding="\n",
)
_GLM = Form(
    Syntax.TAGS,
    "<tool_call>",
    "</tool_call>",
    after_name="\n",
    before_key="<arg_key>",
    after_key="</arg_key>\n<arg_value>",
    after_value="</arg_value>\n",
    hands_over="<|observation|>",
)
_MINIMAX = Form(
    Syntax.TAGS,
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    start="\n",
    between="",
    before_name='<invoke name="',
    after_name='">\n',
    after_call="</invoke>\n",
    before_key='<parameter name="',
    after_key='">',
    after_value="</parameter>\n",
)
_GEMMA = Form(
    Syntax.LITERALS,
    "<|tool_call>",
    "<tool_call|>",
    before_name="call:",
    after_name="{",
    after_call="}",
    after_key=":",
    quote='<|"|>',
    hands_over="<|tool_response>",
)
_PYTHON = replace(
    _LIST,
    syntax=Syntax.LITERALS,
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    after_name="(",
    after_call=")",
    after_key="=",
)
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = Form(
    Syntax.JSON,
    f"<{_BAR}tool▁calls▁begin{_BAR}>",
    f"<{_BAR}tool▁calls▁end{_BAR}>",
    between="\n",
    before_name=f"<{_BAR}tool▁call▁begin{_BAR}>",
    after_name=f"<{_BAR}tool▁sep{_BAR}>",
    after_call=f"<{_BAR}tool▁call▁end{_BAR}>",
)

FORMS = (
    _JSON_IN_TAGS,
    _XML,
    _GLM,
    _MINIMAX,
    _GEMMA,
    _PYTHON,
    _GRANITE,
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        before_name=f"{_DEEPSEEK.before_name}function{_DEEPSEEK.after_name}",
        after_name="\n```json\n",
        after_call=f"\n```{_DEEPSEEK.after_call}",
    ),
    replace(_LIST, opening="<TOOLCALL>", closing="</TOOLCALL>"),
    replace(_LIST, opening="[TOOL_CALLS]", start="\n["),
    Form(Syntax.JSON, "[TOOL_CALLS]", after_name="[ARGS]", id_marker="[CALL_ID]"),
    Form(Syntax.OBJECT, "<|python_tag|>", arguments_key="parameters", bare_start="{"),
)
MARKERS = frozenset(marker for form in FORMS for marker in form.markers)


def described_form(prompt: str, added: set[str]) -> Form | None:
    """Of a template that writes no calls: by what its `prompt` tells the model, or else by the `added` tokens."""
    for form, sign in ((_XML, "<function="), (_GLM, "<arg_key>"), (_JSON_IN_TAGS, ""), (_GRANITE, "")):
        if form.opening in prompt and sign in prompt:
            return form
    return next((form for form in (_GRANITE, _PYTHON) if form.opening in added), None)
