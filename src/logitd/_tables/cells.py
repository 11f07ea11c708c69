"""Spells cells as JSON and as text.

A cell is a JSON value, an `orjson.Fragment` where orjson cannot write one, or an Arrow scalar.
"""

import ast
import json
import math
import warnings
from contextlib import suppress
from typing import Any

import orjson

from logitd._arrays import Listed


def plain(cell: Any) -> Any:
    """For orjson's `default`. Only a Parquet file has such cells, so only it needs Arrow."""
    if isinstance(cell, Listed):
        return cell.tolist()
    from logitd._tables import arrow

    return arrow.plain(cell)


def value(cell: Any) -> Any:
    """Give a cell as JSON's types. Parquet fills in the keys that an object lacks with null."""
    if not hasattr(cell, "as_py"):
        return json.loads(as_json(cell)) if isinstance(cell, orjson.Fragment) else cell
    return _without_nulls(json.loads(as_json(cell)))


def _without_nulls(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _without_nulls(each) for key, each in item.items() if each is not None}
    return list(map(_without_nulls, item)) if isinstance(item, list) else item


def listed(cell: Any) -> Any:
    """As `value`, and a string may spell a list as JSON, or as pandas writes one to CSV."""
    if not isinstance(cell, str):
        return value(cell)
    for parse in json.loads, ast.literal_eval:
        problems = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
        with suppress(*problems), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(parse(cell.strip())))
    return cell


def as_json(cell: Any) -> str:
    return orjson.dumps(cell, plain).decode()


def as_text(cell: Any) -> str | None:
    """Spell a cell as a CSV file has it."""
    if cell is None or isinstance(cell, str):
        return cell
    if hasattr(cell, "as_py"):
        return as_text(plain(cell))
    if isinstance(cell, float) and not math.isfinite(cell):
        return json.dumps(cell)
    return as_json(cell)
