"""Which keywords constrain a value, what they take, and which a grammar cannot enforce."""

import math
from collections.abc import Callable, Iterator
from typing import Any

Keywords = dict[str, Any]

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and not value % 1


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _one_or_list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: check(value) or _list_of(check)(value)


def _is_schemas_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


_TAKES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("type", _one_or_list_of(_TYPES.__contains__), f"one or more of {', '.join(_TYPES)}"),
    ("enum", _list_of(lambda value: True), "a list"),
    ("const nullable discriminator", lambda value: True, "anything"),
    ("allOf anyOf oneOf prefixItems", _list_of(_is_schema), "a list of schemas"),
    ("items", _one_or_list_of(_is_schema), "a schema"),
    ("additionalItems additionalProperties propertyNames", _is_schema, "a schema"),
    ("properties patternProperties", _is_schemas_by_name, "an object of schemas"),
    ("required", _list_of(_is_text), "a list of names"),
    ("$ref pattern format", _is_text, "a string"),
    ("minimum maximum", _is_number, "a number"),
    ("exclusiveMinimum exclusiveMaximum", lambda v: type(v) is bool or _is_number(v), "a number"),
    ("multipleOf", lambda value: _is_number(value) and value != 0, "a number above 0"),
    ("minLength maxLength minItems maxItems minProperties maxProperties", _is_count, "a count"),
]
_ENFORCED = {name: (check, kind) for names, check, kind in _TAKES for name in names.split()}

# A keyword means nothing in a draft before its own.
_SINCE = {
    **dict.fromkeys(["contains", "propertyNames"], 6),
    "if": 7,
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "$recursiveRef"], 2019),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], 2019),
    **dict.fromkeys(["prefixItems", "$dynamicRef"], 2020),
}
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}


def _is_open(schema: Any) -> bool:
    return schema is True or schema == {}


def _has_dependencies(value: Any, _: Keywords) -> bool:
    return not isinstance(value, dict) or any(v not in ([], {}, True) for v in value.values())


_BITES: dict[str, Callable[[Any, Keywords], bool]] = {
    "not": lambda value, _: value is not False,
    "if": lambda _, beside: not all(_is_open(beside.get(k, True)) for k in ("then", "else")),
    "uniqueItems": lambda value, beside: (
        value is not False and beside.get("maxItems") not in (0, 1)
    ),
    "contains": lambda _, beside: beside.get("minContains") != 0 or "maxContains" in beside,
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], _has_dependencies),
    **dict.fromkeys(_UNEVALUATED, lambda value, _: not _is_open(value)),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], lambda value, _: True),
}
"""For each keyword that cannot be enforced, whether this use of it rules anything out."""


def sift(contents: Keywords, draft: int) -> tuple[Keywords, list[tuple[str, str]]]:
    """The keywords to enforce, and those that cannot be, each with the reason."""
    kept, dropped = {}, []
    for keyword, value in _respelled(contents, draft):
        if keyword in _ENFORCED:
            check, kind = _ENFORCED[keyword]
            if check(value):
                kept[keyword] = value
            else:
                dropped.append((keyword, f"should be {kind}"))
        elif keyword in _BITES and _BITES[keyword](value, contents):
            dropped.append((keyword, "is not supported"))
    return kept, dropped


def _respelled(contents: Keywords, draft: int) -> Iterator[tuple[str, Any]]:
    for keyword, value in contents.items():
        if _SINCE.get(keyword, 0) > draft:
            continue
        if keyword == "not" and _is_open(value):  # How zod writes `never` and `undefined`.
            yield "enum", []
        elif keyword == "enum" and _is_open(contents.get("not")):
            continue
        elif keyword in _UNEVALUATED and _IN_PLACE.isdisjoint(contents):
            if _UNEVALUATED[keyword] not in contents:
                yield _UNEVALUATED[keyword], value
            elif isinstance(contents.get("items"), list):
                yield keyword, value
        else:
            yield keyword, value
