"""The cells that pass from the input to the output, and the types of their columns.

A cell is a JSON value. One that Python's own types would change, such as a decimal or a date, is
an `orjson.Fragment`, which DuckDB can cast back to the type of its column.
"""

import json
import re
from typing import Any, NamedTuple

import orjson

from logitd._batch.rows.database import identifier

TEXT = "VARCHAR"
JSON = "JSON"
SMALL_INTEGERS = {"TINYINT", "SMALLINT", "INTEGER", "UTINYINT", "USMALLINT", "UINTEGER"}

_EXACT_IN_DOUBLE = {*SMALL_INTEGERS, "FLOAT", "DOUBLE"}
_DEEPEST_TYPE = 8
_NOT_FINITE = re.compile(rb"NaN|Infinity")


class _List(NamedTuple):
    item: "CellType"


class _Integer(NamedTuple):
    """Of JSON, where one column may hold both 1 and 1.5."""

    fits_double: bool


CellType = str | _List | _Integer | dict[str, "CellType"] | None
"""A string is DuckDB's name for it, a dict is a struct, and None has held only nulls."""


def type_of(cell: Any, depth: int = 0) -> CellType:
    match cell:
        case None:
            return None
        case str():
            return TEXT
        case bool():
            return "BOOLEAN"
        case int() if -(2**63) <= cell < 2**63:
            return _Integer(abs(cell) <= 2**53)
        case float():
            return "DOUBLE"
        case list() if depth < _DEEPEST_TYPE:
            item = None
            for each in cell:
                item = widened(item, type_of(each, depth + 1))
            return _List(item)
        case dict() if depth < _DEEPEST_TYPE and _can_be_struct(cell):
            return {name: type_of(each, depth + 1) for name, each in cell.items()}
    return JSON


def _can_be_struct(cell: dict[str, Any]) -> bool:
    is_plain = all(name and name.isprintable() for name in cell)
    return is_plain and 0 < len(cell) == len({name.lower() for name in cell})


def widened(a: CellType, b: CellType) -> CellType:
    """A type that holds the values of both, exactly."""
    if a is None or b is None or a == b:
        return b if a is None else a
    if isinstance(a, _List) and isinstance(b, _List):
        return _List(widened(a.item, b.item))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {name: widened(a[name], b[name]) for name in a}
    if {sql_type(a), sql_type(b)} <= {*SMALL_INTEGERS, "BIGINT"}:
        return _Integer(_fits_double(a) and _fits_double(b))
    return "DOUBLE" if _fits_double(a) and _fits_double(b) else JSON


def _fits_double(kind: CellType) -> bool:
    return kind.fits_double if isinstance(kind, _Integer) else sql_type(kind) in _EXACT_IN_DOUBLE


def sql_type(kind: CellType) -> str:
    if isinstance(kind, _Integer):
        return "BIGINT"
    if isinstance(kind, _List):
        return f"{sql_type(kind.item)}[]"
    if isinstance(kind, dict):
        fields = (f"{identifier(name)} {sql_type(each)}" for name, each in kind.items())
        return f"STRUCT({', '.join(fields)})"
    return kind or TEXT


def as_json(cell: Any) -> str | None:
    return None if cell is None else orjson.dumps(cell).decode()


def as_text(cell: Any) -> str | None:
    """As a CSV file has it."""
    if cell is None or isinstance(cell, str):
        return cell
    text = orjson.dumps(cell).decode()
    if text == "null":
        return None
    return str(json.loads(text)) if text.startswith('"') else text


def portable(cell: Any) -> Any:
    """Can be pickled, and has null for the NaN and infinities that DuckDB writes and JSON lacks."""
    if not isinstance(cell, orjson.Fragment):
        return cell
    return json.loads(orjson.dumps(cell), parse_constant=lambda _: None)


def in_json(cell: Any) -> Any:
    """The cell itself, unless JSON cannot hold it."""
    if isinstance(cell, orjson.Fragment) and _NOT_FINITE.search(orjson.dumps(cell)):
        return portable(cell)
    return cell
