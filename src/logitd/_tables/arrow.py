"""Converts between cells and Arrow, whose types a Parquet file has."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import orjson
import pyarrow as pa

from logitd._tables import cells
from logitd._tables.source import writable

_DEEPEST_TYPE = 8
_EXACT_DIGITS = 15
_UNSPELT = re.compile(r"""[^ -~]|[\\'"]""")


def plain(cell: pa.Scalar, *, in_utc: bool = False) -> Any:
    """Give the JSON value of a scalar, with every digit of a decimal or a time."""
    kind = cell.type
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.MapScalar):
        return {cells.as_text(pair[0]): plain(pair[1], in_utc=in_utc) for pair in cell.values}
    if isinstance(cell, pa.ListScalar):
        is_native = pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        return cell.as_py() if is_native else [plain(each, in_utc=in_utc) for each in cell.values]
    if isinstance(cell, pa.StructScalar):
        return {name: plain(each, in_utc=in_utc) for name, each in cell.items()}
    if pa.types.is_duration(kind):
        return cell.value
    if pa.types.is_temporal(kind):
        if in_utc and getattr(kind, "tz", None):
            cell = cell.cast(pa.timestamp(kind.unit, "+00:00"))
        text = re.sub(r"(\.\d*?[1-9])0*\b|\.0+", r"\1", cell.cast(pa.string()).as_py())
        if getattr(kind, "tz", None):
            text = text.replace("Z", "+0000")
            return f"{text[:-2]}:{text[-2:]}".removesuffix(":00")
        return text
    value = cell.as_py()
    if pa.types.is_decimal(kind):
        return float(value) if kind.precision <= _EXACT_DIGITS else orjson.Fragment(f"{value:f}")
    if isinstance(kind, pa.JsonType):
        return writable(json.loads(value))
    if isinstance(value, bytes):
        return _UNSPELT.sub(lambda found: f"\\x{ord(found[0]):02X}", value.decode("latin-1"))
    return value if isinstance(value, str | int | float) else str(value)


class _List(NamedTuple):
    item: "CellType"


class _Integer(NamedTuple):
    """Of JSON, where one column may hold both 1 and 1.5."""

    fits_double: bool


CellType: TypeAlias = pa.DataType | _List | _Integer | dict[str, Any] | None
"""A dict is a struct, and None has held only nulls."""

_JSON = pa.json_()


def type_of(cell: Any, depth: int = 0) -> CellType:
    match cell:
        case None:
            return None
        case str():
            return pa.string()
        case bool():
            return pa.bool_()
        case int() if -(2**63) <= cell < 2**63:
            return _Integer(abs(cell) <= 2**53)
        case float():
            return pa.float64()
        case list() if depth < _DEEPEST_TYPE:
            item = None
            for each in cell:
                item = widened(item, type_of(each, depth + 1))
            return _List(item)
        case dict() if depth < _DEEPEST_TYPE and cell:
            return {name: type_of(each, depth + 1) for name, each in cell.items()}
    return _JSON


def widened(a: CellType, b: CellType) -> CellType:
    """Find a type that holds the values of both, exactly."""
    if a is None or b is None or (type(a) is type(b) and a == b):
        return b if a is None else a
    if isinstance(a, _List) and isinstance(b, _List):
        return _List(widened(a.item, b.item))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {name: widened(a[name], b[name]) for name in a}
    both = {arrow_type(a), arrow_type(b)}
    if all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in both):
        return _Integer(_fits_double(a) and _fits_double(b))
    if both <= {pa.string(), pa.large_string(), pa.string_view()}:
        return pa.string()
    return pa.float64() if _fits_double(a) and _fits_double(b) else _JSON


def _fits_double(kind: CellType) -> bool:
    if isinstance(kind, _Integer):
        return kind.fits_double
    own = arrow_type(kind)
    return bool(pa.types.is_floating(own) or (pa.types.is_integer(own) and own.bit_width <= 32))


def arrow_type(kind: CellType) -> pa.DataType:
    """A list or a struct with a part that only JSON can hold is JSON as a whole."""
    if isinstance(kind, _Integer):
        return pa.int64()
    if isinstance(kind, _List):
        return _JSON if (item := arrow_type(kind.item)) == _JSON else pa.list_(item)
    if isinstance(kind, dict):
        fields = {name: arrow_type(each) for name, each in kind.items()}
        return _JSON if _JSON in fields.values() else pa.struct(fields)
    return pa.string() if kind is None else kind


def array_of(column: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == _JSON:
        column = [None if cell is None else cells.as_json(cell) for cell in column]
    elif kind == pa.string():
        column = [cell if type(cell) is str else cells.as_text(cell) for cell in column]
    else:
        # Another file may have the column in a narrower type.
        column = [c.as_py() if isinstance(c, pa.Scalar) and c.type != kind else c for c in column]
    return pa.array(column, kind)
