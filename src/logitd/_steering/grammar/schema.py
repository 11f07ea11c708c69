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


def serialise(schema: Any, layout: dict[str, Any] = FLEXIBLE) -> str:
    """The text of a schema that was given as an object, a boolean or JSON text."""
    try:
        return json.dumps(
            _as_object(schema) | {"x-guidance": layout},
            ensure_ascii=False,
            allow_nan=False,
            separators=(",", ":"),
        )
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not plain JSON ({error}).") from None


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
