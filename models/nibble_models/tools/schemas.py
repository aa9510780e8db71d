"""What we ourselves need to know of a JSON schema. It may be malformed: llguidance is the judge of that."""

import json
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from ..errors import PromptError

MAX_CHARACTERS = 100_000
MAX_PROPERTIES = 500
MAX_REFERENCE_DEPTH = 1000  # llguidance follows a chain of references by recursion, and would overflow its stack.
DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *DEFINITIONS}
_MAX_ALTERNATIVES = 64
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def require_small_and_local(schema: Any) -> None:
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_CHARACTERS:
        raise PromptError(f"a schema may have at most {MAX_CHARACTERS} characters")
    objects = list(_objects(schema))
    sizes = (
        len(each[key]) for each, _ in objects for key in ("properties", "required") if isinstance(each.get(key), Sized)
    )
    if max(sizes, default=0) > MAX_PROPERTIES:
        raise PromptError(f"an object in a schema may have at most {MAX_PROPERTIES} properties")
    depths = sorted((each["$ref"], depth) for each, depth in objects if isinstance(each.get("$ref"), str))
    if remote := [target for target, _ in depths if not target.startswith("#")]:
        raise PromptError(f"a $ref must point into its own schema, and is {remote[0]!r:.80}")
    # A chain passes each target once. Under an inner id, the same words name another target.
    has_ids = any(isinstance(each.get(key), str) for each, _ in objects[1:] for key in ("$id", "id"))
    if sum(depth for _, depth in (depths if has_ids else dict(depths).items())) > MAX_REFERENCE_DEPTH:
        raise PromptError(f"the depths of a schema's different $refs may add up to at most {MAX_REFERENCE_DEPTH}")


def references(value: Any) -> list[str]:
    return [each["$ref"] for each, _ in _objects(value) if isinstance(each.get("$ref"), str)]


def _objects(value: Any, depth: int = 1) -> Iterator[tuple[Mapping[str, Any], int]]:
    if isinstance(value, Mapping):
        yield value, depth
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _objects(item, depth + 1)


def has_only(schema: Any, *keywords: str) -> bool:
    """Apart from those that constrain nothing."""
    return isinstance(schema, Mapping) and schema.keys() <= {*keywords, *_ANNOTATIONS}


def properties(schema: Any) -> Mapping[str, Any]:
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def required(schema: Mapping[str, Any]) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list | tuple) else []


def alternatives(schema: Any, root: Any, is_exact: bool = True) -> list[Any]:
    """A value must fit one of them. Unless `is_exact`, keywords beside a choice or a reference are left out."""
    found: list[Any] = []
    open_ = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not open_:
            return found
        each = open_.pop()
        if (choices := _choices(each, root, is_exact)) is None:
            found.append(each)
        else:
            open_ += reversed(choices)
    return [schema]


def _choices(schema: Any, root: Any, is_exact: bool) -> list[Any] | None:
    if not isinstance(schema, Mapping):
        return None
    for key in ("anyOf",) if is_exact else ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(key), list) and schema[key] and (not is_exact or has_only(schema, key)):
            return list(schema[key])
    if isinstance(schema.get("$ref"), str) and (not is_exact or has_only(schema, "$ref")):
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return None if target is None else [target]
    if isinstance(schema.get("type"), list) and schema["type"] and "enum" not in schema:
        return [{**schema, "type": kind} for kind in schema["type"]]
    return None


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def types(schema: Any, root: Any) -> set[str]:
    """Those that it names, or that its listed values have. Integers count as numbers."""
    found: set[str] = set()
    for each in alternatives(schema, root, is_exact=False):
        if isinstance(each, Mapping) and isinstance(each.get("type"), str):
            found.add(each["type"].replace("integer", "number"))
        elif isinstance(each, Mapping):
            found.update(map(type_of, _listed(each) or ()))
    return found


def plain_strings(schema: Any, root: Any, ending: str) -> list[str | type[str] | None] | None:
    """Its values, if all can be written with no quotes before `ending`: strings, None, or `str` for any string."""
    values: list[Any] = []
    for each in alternatives(schema, root):
        if not (has_only(each, "type", "enum") or has_only(each, "type", "const")):
            return None
        kinds = each.get("type", ["string", "null"])
        if (listed := _listed(each)) is None:
            values.append(str if each.get("type") == "string" else None if each.get("type") == "null" else False)
        elif listed and all(type_of(value) in (kinds if isinstance(kinds, list) else [kinds]) for value in listed):
            values += listed
        else:
            return None
    is_plain = all(value in (None, str) or (isinstance(value, str) and ending not in value) for value in values)
    return values if is_plain else None


def _listed(schema: Mapping[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None
