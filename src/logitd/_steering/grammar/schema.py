"""Prepares a JSON Schema for llguidance."""

import json
from typing import Any

from logitd._steering.grammar.errors import GrammarError

Schema = dict[str, Any]

# These replace the schema's own `x-guidance`, which could turn enforcement off.
_STRICT = {"lenient": False, "coerce_one_of": False}
# Enough for any usual layout, and too little for a model to get stuck in.
FLEXIBLE = _STRICT | {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}
# As chat templates write a call's arguments, so that the next turn's prompt repeats this reply.
AS_IN_TEMPLATES = _STRICT | {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_NOT_SCHEMAS = {"const", "enum", "default", "example", "examples"}
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# llguidance holds numbers as doubles, and would round a larger integer without a word.
_LARGEST_INTEGER = 2**53 - 1


def _as_object(schema: Any) -> Schema:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except ValueError as error:
            raise GrammarError(f"it is a string that does not hold JSON ({error}).") from None
    if schema is False:
        raise GrammarError("the schema `false` allows no value.")
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object.")
    return schema


def _would_be_rounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_would_be_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_INTEGER


def _sound_value(keyword: str, value: Any) -> Any:
    if keyword in (*_BOUND_SIGNS, "const", "enum") and _would_be_rounded(value):
        sign = _BOUND_SIGNS.get(keyword, 0)
        if isinstance(value, int) and value * sign > 0:  # Such as the range of a 64-bit integer.
            return sign * _LARGEST_INTEGER
        raise GrammarError(f"`{keyword}` holds an integer beyond ±{_LARGEST_INTEGER:,}.")
    if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: _sound(inner) for name, inner in value.items()}
    return value if keyword in _NOT_SCHEMAS else _sound(value)


def _sound(schema: Any) -> Any:
    """Narrows or refuses what llguidance would accept and then not enforce exactly."""
    if isinstance(schema, list):
        return list(map(_sound, schema))
    if not isinstance(schema, dict):
        return schema
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise GrammarError(
            "`minProperties` may exceed the number of `required` names by one at most, as a "
            "grammar cannot keep other names distinct."
        )
    return {
        keyword: _sound_value(keyword, value)
        for keyword, value in schema.items()
        if not (keyword == "uniqueItems" and value is False)
    }


def dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not plain JSON ({error}).") from None


def serialise(schema: Any, layout: dict[str, Any] = FLEXIBLE) -> str:
    """What to give llguidance for a schema that is an object, a boolean or JSON text."""
    return dumps(_sound(_as_object(schema)) | {"x-guidance": layout})


def for_arguments(parameters: Schema | None) -> Schema:
    """A function takes an object, and no argument that it does not list unless it says so."""
    schema: Schema = dict(parameters or {"properties": {}})
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise GrammarError('`parameters` must have the type "object".')
    schema["type"] = "object"
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and _ADDS_PROPERTIES.isdisjoint(schema)
    ):
        schema.setdefault("additionalProperties", False)
    return schema
