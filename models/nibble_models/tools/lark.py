"""Writes the grammar of an answer, in llguidance's Lark.

Its lexer takes the longest match and never goes back, so no choice here begins as free text would.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .. import harmony
from ..errors import PromptError
from ..thinking import Tags, Thinking
from ..vocabulary import Vocabulary
from . import schemas
from .forms import HARMONY, MARKER, Form, Syntax
from .reader import is_word

# White space is bounded everywhere, since a model that may not write what it wants to would write no end of it.
_JSON_STYLE = {"whitespace_pattern": r"\n[ \t]{0,16}| "}
_HEAD = ['%llguidance {"no_forcing": true}', "TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,2}/"]
_MAX_CHARACTERS = 1_000_000
_MAX_DEPTH = 6  # Of the values that have a form's own syntax. Deeper ones are JSON.
_OBJECT = ("type", "properties", "required", "additionalProperties")


class Lark:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules: dict[str, str] = {}  # From all that follows a name to that name.
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([*_HEAD, f"start: {start}", *(name + rule for rule, name in self._rules.items())])

    def json(self, schema: Any) -> str:
        if schema is False:
            raise PromptError("the schema allows no value")
        if schema is not True and not isinstance(schema, Mapping):
            raise PromptError(f"a schema must be an object, and is {schema!r:.80}")
        styled = {**({} if schema is True else schema), "x-guidance": _JSON_STYLE}
        return self._rule(f"%json {json.dumps(styled)}")

    def reply(self, prompt: Sequence[int], tags: Tags | None, answer: str | None, calls: str | None) -> str:
        """Any reasoning, and then an answer or calls."""
        ending = " | ".join(filter(None, (answer, calls)))
        if channels := harmony.Channels.after(self._vocabulary, prompt):
            return self._in_channels(channels, answer, calls)
        if tags is None:
            return ending
        thinking = Thinking(tags, self._vocabulary.end_of(prompt))
        if thinking.is_reasoning:
            return f"{self._reasoning(tags.closing)} SPACE? ({ending})"
        if thinking.is_at_start:
            return f"SPACE? ({self._fixed(tags.opening)} {self._reasoning(tags.closing)} SPACE?)? ({ending})"
        return f"SPACE? ({ending})"

    def _reasoning(self, closing: str) -> str:
        """Its reader takes the closing tag in any spelling."""
        if closing not in self._vocabulary.added_ids:
            return self._until(closing)
        return f"{self._rule(f'TEXT & ~(TEXT? {_literal(closing)} TEXT?)', kind='T')}? {self._fixed(closing)}"

    def _in_channels(self, channels: harmony.Channels, answer: str | None, calls: str | None) -> str:
        resume = self._fixed("<|end|><|start|>assistant")
        final = answer and f"{self._fixed('<|channel|>final<|message|>')} ({answer})"
        ending = " | ".join(filter(None, (final, calls)))
        if channels.awaits_channel:
            return f"({self._fixed('<|channel|>analysis<|message|>')} TEXT? {resume})? ({ending})"
        if channels.name == "analysis":
            return f"TEXT? {resume} ({ending})"
        if channels.in_header or not answer:
            raise PromptError("a schema or a tool call cannot be enforced after the header that the prompt ends with")
        return answer

    def text(self, form: Form, may_be_bare: bool = True) -> str:
        """Any that has no opening."""
        expression = "TEXT"
        for spelling in self._spellings(form):
            expression += f" & ~(TEXT? {_literal(spelling)} TEXT?)"
        if form.bare_start and not may_be_bare:
            expression += rf" & ~(/\s*/ {_literal(form.bare_start)} TEXT?)"
        return self._rule(expression, kind="T") + "?"

    def _spellings(self, form: Form) -> list[str]:
        """The openings that are text."""
        return [form.opening] * (form.opening not in self._vocabulary.added_ids) + list(form.misspellings)

    def calls(self, form: Form, tools: Mapping[str, Any], is_single: bool, after_text: bool) -> str:
        call = self._rule(" | ".join(self._call(form, name, schema) for name, schema in tools.items()))
        if form == HARMONY:
            preamble = (
                f"{self._fixed('<|channel|>commentary<|message|>')} TEXT {self._fixed('<|end|><|start|>assistant')}"
            )
            return f"({preamble})? {call}" if after_text else call
        more = "" if is_single or form.between is None else f"({self._fixed(form.between)} {call})*"
        body = self._rule(f"{self._fixed(form.start)} {call} {more} {self._fixed(form.end + form.closing)}")
        opening = self._fixed(form.opening)
        firsts = [self._until(text, is_text=True) if after_text else _literal(text) for text in self._spellings(form)]
        if form.opening in self._vocabulary.added_ids:
            firsts.append(f"{self.text(form)} {opening}" if after_text else opening)
        repeats = not is_single and form.between is None and not form.bare_start
        return f"({' | '.join(firsts)}) {body}" + f" (SPACE? {opening} {body})*" * repeats

    def _call(self, form: Form, name: str, schema: Mapping[str, Any]) -> str:
        if form == HARMONY:
            constrain = self._fixed("<|constrain|>") + "?" if "<|constrain|>" in self._vocabulary.added_ids else ""
            header = f"{self._fixed('<|channel|>')} {_literal(f'commentary to=functions.{name} ')} {constrain}"
            return f"{header} {self._fixed('json<|message|>')} {self.json(schema)}"
        if form.syntax == Syntax.OBJECT:
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}":'
            return f'{_literal(head)} " "? {self.json(schema)} "}}"'
        if form.syntax == Syntax.JSON:
            arguments = self.json(schema)
        elif not _is_plain_object(schema):
            raise PromptError(
                "this model names arguments one by one: their schema may have only properties with plain "
                "names, required and additionalProperties"
            )
        else:
            arguments = self._arguments(form, schema, schema, 0)
        head = f"{self._fixed(form.before_name)} {_literal(name)} {self._fixed(form.after_name)}"
        return f"{head} {arguments} {self._fixed(form.after_call)}"

    def _arguments(self, form: Form, schema: Mapping[str, Any], root: Mapping[str, Any], depth: int) -> str:
        """In the order that the template shows them in. There are none but those that the schema lists."""
        listed, needed = schemas.properties(schema), schemas.required(schema)
        comma = '"," " "?' if form.syntax == Syntax.LITERALS else ""
        first = rest = '""'
        for key in reversed(sorted(listed, key=str.lower) if form.quote else list(listed)):
            value = self._value(form, listed[key], root, depth) if comma else self._tagged(form, listed[key], root)
            item = self._rule(f"{self._fixed(form.before_key)} {_literal(key)} {self._fixed(form.after_key)} {value}")
            first = self._rule(f"{item} {rest}" + f" | {first}" * (key not in needed))
            rest = self._rule(f"({comma} {item}){'?' * (key not in needed)} {rest}")
        return first

    def _tagged(self, form: Form, schema: Any, root: Mapping[str, Any]) -> str:
        ending, padding = form.after_value.strip(), form.padding
        if (values := schemas.plain_strings(schema, root, ending)) is None:
            value = self._value(form, schema, root, 0)
            return f"{_literal(padding)} {value} {_literal(padding)} {self._fixed(form.after_value)}"
        if str in values:
            return f"{self._until(ending)} SPACE?"
        texts = (_literal(f"{padding}{'null' if value is None else value}{padding}") for value in values)
        return f"({' | '.join(texts)}) {self._fixed(form.after_value)}"

    def _value(self, form: Form, schema: Any, root: Mapping[str, Any], depth: int) -> str:
        """JSON, which the reader takes in any form, unless the form has a way of its own to write it."""
        if form.quote and depth < _MAX_DEPTH:
            choices = [self._quoted(form, each, root, depth + 1) for each in schemas.alternatives(schema, root)]
            return self._rule(" | ".join(choices))
        if schemas.has_only(schema, "type") and schema.get("type") == "boolean":
            return '("true" | "false" | "True" | "False")'
        return self._part(schema, root)

    def _quoted(self, form: Form, schema: Any, root: Mapping[str, Any], depth: int) -> str:
        quote = self._fixed(form.quote)
        if values := schemas.plain_strings(schema, root, form.quote):
            texts = [f"{quote} {_literal(value)} {quote}" for value in values if isinstance(value, str)]
            texts = [f"{quote} {self._until(form.quote)}"] if str in values else texts
            return " | ".join(texts + ['"null"'] * (None in values))
        if schemas.has_only(schema, "type", "items") and schema.get("type") == "array" and schema.get("items"):
            item = self._value(form, schema["items"], root, depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        if _is_plain_object(schema) and schemas.properties(schema):
            return f'"{{" {self._arguments(form, schema, root, depth)} "}}"'
        return self._part(schema, root)

    def _part(self, schema: Any, root: Mapping[str, Any]) -> str:
        """A part of `root`, as JSON."""
        if not schemas.references(schema) or not isinstance(schema, Mapping):
            return self.json(schema)
        definitions = {key: root[key] for key in schemas.DEFINITIONS if key in root}
        places = tuple(f"#/{key}/" for key in definitions)
        if not all(target.startswith(places) for target in schemas.references([schema, definitions])):
            raise PromptError("this model names arguments one by one: a $ref must point into $defs")
        return self.json({**schema, **definitions})

    def _fixed(self, text: str) -> str:
        """A form's own text, whose markers are tokens where the vocabulary has them. A user's is a `_literal`."""
        ids = self._vocabulary.added_ids
        lines = (
            " ".join(
                f"<[{ids[part]}]>" if part in ids and index % 2 else _literal(part) for index, part in parts if part
            )
            for parts in (enumerate(MARKER.split(line)) for line in text.split("\n"))
        )
        return " SPACE? ".join(lines)

    def _until(self, marker: str, is_text: bool = False) -> str:
        if marker in self._vocabulary.added_ids and not is_text:
            return f"TEXT? <[{self._vocabulary.added_ids[marker]}]>"
        return self._rule(f"TEXT? {_literal(marker)}", options="[lazy]")

    def _rule(self, expression: str, kind: str = "r", options: str = "") -> str:
        self._size += len(expression)
        if self._size > _MAX_CHARACTERS:
            raise PromptError(f"the schemas of a request may make a grammar of at most {_MAX_CHARACTERS} characters")
        return self._rules.setdefault(f"{options}: {expression}", f"{kind}{len(self._rules)}")


def _is_plain_object(schema: Any) -> bool:
    listed = schemas.properties(schema)
    return (
        schemas.has_only(schema, *_OBJECT)
        and schema.get("type") == "object"
        and all(map(is_word, listed))
        and listed.keys() >= set(schemas.required(schema))
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
