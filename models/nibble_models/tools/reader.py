"""Reads one block of tool calls. Values are kept as JSON text, so that a number keeps its digits."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from . import schemas
from .forms import MARKER, Form, Syntax

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"""[^\s<>"'`=:,(){}\[\]\ud800-\udfff]+""")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_PYTHON_STRING = re.compile(r"'(?:[^'\\]++|\\.)*+'|" + _JSON_STRING.pattern, re.DOTALL)
_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_ATOM = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null")
_PYTHON_ATOMS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class Reader:
    """It raises ValueError where the text is not of the form."""

    def __init__(
        self,
        form: Form,
        tools: Mapping[str, Any],
        is_enforced: bool = False,
        stand_ins: Mapping[str, str] | None = None,
        restore: Callable[[str], str] = str,
    ) -> None:
        """`tools` has their schemas. The text has `stand_ins` for the markers that are tokens."""
        self._form, self._tools, self._is_enforced = form, tools, is_enforced
        self._stand_ins, self._restore = stand_ins or {}, restore
        self._is_loose = form.syntax in (Syntax.TAGS, Syntax.LITERALS)
        self._text, self._at = "", 0

    def marked(self, literal: str) -> str:
        return MARKER.sub(lambda match: self._stand_ins.get(match[0], match[0]), literal)

    def read(self, text: str, start: int, has_ended: bool) -> tuple[list[tuple[str, str]], int]:
        """The names and the arguments after an opening, and where the block ends. An ended reply closes it too."""
        self._text, self._at, form = text, start, self._form
        try:
            calls = self._objects() if form.syntax == Syntax.OBJECT else self._calls()
        except RecursionError as error:
            raise ValueError from error
        if not (has_ended and not text[self._at :].strip()):
            self._need(form.closing)
        return calls, self._at

    def _objects(self) -> list[tuple[str, str]]:
        """Models write a list where one call is due, and one call where a list is."""
        calls = self._items(self._object, "]") if self._takes("[") else [self._object()]
        if not calls:
            raise ValueError
        return calls

    def _object(self) -> tuple[str, str]:
        self._need("{")
        members = dict(self._items(self._member, "}"))
        name = json.loads(members.pop("name", "null"))
        arguments = members.get("arguments") or members.get("parameters") or ("" if members else "{}")
        if arguments.startswith('"'):  # As OpenAI's API has them.
            inner = Reader(self._form, {})
            inner._text = json.loads(arguments).strip()
            arguments = inner._value() * (inner._at == len(inner._text))
        if not (isinstance(name, str) and name and arguments.startswith("{")):
            raise ValueError
        return name, arguments

    def _calls(self) -> list[tuple[str, str]]:
        form = self._form
        self._need(form.start)
        calls = [self._call()]
        while form.between is not None and self._is_next(form.between + form.before_name):
            self._need(form.between)
            calls.append(self._call())
        self._need(form.end)
        return calls

    def _call(self) -> tuple[str, str]:
        form = self._form
        self._need(form.before_name)
        name = self._word(self._tools)
        if form.id_marker and self._takes(form.id_marker):
            self._word(())
        self._need(form.after_name)
        schema = self._tools.get(name)
        if form.syntax == Syntax.LITERALS:
            return name, _object(self._items(lambda: self._member(schema, form.after_key), form.after_call))
        if form.syntax == Syntax.JSON:
            self._need("{")
            members = self._items(self._member, "}")
        else:
            members = []
            while self._takes(form.before_key):
                key = self._word(schemas.properties(schema))
                self._need(form.after_key)
                members.append((key, self._tagged(schemas.properties(schema).get(key), schema)))
        self._need(form.after_call)
        return name, _object(members)

    def _tagged(self, schema: Any, root: Any) -> str:
        start, ending, padding = self._at, self._form.after_value.strip(), self._form.padding
        types = schemas.types(schema, root)
        is_json = self._is_enforced and schemas.plain_strings(schema, root, ending) is None
        if is_json or types != {"string"}:
            with suppress(ValueError):
                value = self._value()
                self._need(ending)
                kind = _TYPES.get(value[0], "number")
                if is_json or (kind != "string" and (kind in types or "string" not in types)):
                    return value
        self._at = start
        return _string(self._until(ending).removeprefix(padding).removesuffix(padding))

    def _member(self, schema: Any = None, separator: str = ":") -> tuple[str, str]:
        key = self._quoted()
        if key is None and not self._is_loose:
            raise ValueError
        key = self._word(schemas.properties(schema)) if key is None else key
        self._need(separator)
        return key, self._value()

    def _value(self) -> str:
        if (text := self._quoted()) is not None:
            return _string(text)
        if self._takes("{"):
            return _object(self._items(self._member, "}"))
        if self._takes("["):
            return f"[{', '.join(self._items(self._value, ']'))}]"
        for word, atom in _PYTHON_ATOMS.items() if self._is_loose else ():
            if self._takes(word):
                return atom
        if (number := self._match(_ATOM)) is None:
            raise ValueError
        return number

    def _quoted(self) -> str | None:
        if self._form.quote and self._takes(self._form.quote):
            return self._until(self._form.quote)
        if (literal := self._match(_PYTHON_STRING if self._is_loose else _JSON_STRING)) is None:
            return None
        if self._is_loose:
            literal = f'"{_ESCAPE.sub(_json_escape, literal[1:-1])}"'
        text = self._restore(json.loads(literal, strict=False))
        text.encode()  # An escape may have made half a character.
        return text

    def _items(self, read_item: Callable[[], Any], end: str) -> list[Any]:
        items: list[Any] = []
        while not self._takes(end):
            self._need("," if items else "")
            items.append(read_item())
        return items

    def _word(self, known: Iterable[str]) -> str:
        """One that is `known` may have any characters."""
        usual = self._match(_WORD) or ""
        self._at -= len(usual)
        if not (word := max([usual, *(each for each in known if self._text.startswith(each, self._at))], key=len)):
            raise ValueError
        self._at += len(word)
        return word

    def _until(self, literal: str) -> str:
        start, end = self._at, self._text.index(ending := self.marked(literal), self._at)
        self._at = end + len(ending)
        return self._restore(self._text[start:end])

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        self._at = self._after_space(self._at)
        if (match := pattern.match(self._text, self._at)) is None:
            return None
        self._at = match.end()
        return match[0]

    def _takes(self, literal: str) -> bool:
        at = self._at
        for part in (self.marked(literal) if len(literal) > 1 else literal).split():
            if not self._text.startswith(part, at := self._after_space(at)):
                return False
            at += len(part)
        self._at = at
        return True

    def _is_next(self, literal: str) -> bool:
        at, is_next = self._at, self._takes(literal)
        self._at = at
        return is_next

    def _need(self, literal: str) -> None:
        if not self._takes(literal):
            raise ValueError

    def _after_space(self, at: int) -> int:
        match = _SPACE.match(self._text, at)
        return match.end() if match else at


def is_word(text: str) -> bool:
    """Whether it reads as a key without quotes."""
    return bool(_WORD.fullmatch(text))


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _object(members: Iterable[tuple[str, str]]) -> str:
    return f"{{{', '.join(f'{_string(key)}: {value}' for key, value in members)}}}"


def _json_escape(match: re.Match[str]) -> str:
    """For one of Python's, or a bare quote."""
    special = {'"': '\\"', "\\'": "'", "\\x": "\\u00"}
    return special.get(match[0]) or "\\" * (match[0][1] not in '"\\/bfnrtu') + match[0]
