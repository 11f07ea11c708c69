"""Spells cells as JSON and as text.

A cell is a JSON value, an `orjson.Fragment` where orjson cannot write one, or an Arrow scalar.
"""

import json
import math
from typing import Any

import orjson


def plain(cell: Any) -> Any:
    """For orjson's `default`. Only a Parquet file has such cells, so only it needs Arrow."""
    from logitd._tables import arrow

    return arrow.plain(cell)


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
