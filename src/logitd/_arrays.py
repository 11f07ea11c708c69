"""The array types that pass between packages."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Places = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Listed:
    """A cell that is a list, in a column whose lists differ in length."""

    def __init__(self, values: NDArray[Any], present: Flags | None = None) -> None:
        self.values, self.present = values, present
        """The places in the list that `values` fill, if the others are null."""

    def tolist(self) -> list[Any]:
        values: list[Any] = self.values.tolist()
        if self.present is None:
            return values
        each = iter(values)
        return [next(each) if is_present else None for is_present in self.present.tolist()]


class Column(NamedTuple):
    """The type of a table's column. Strings are objects, and a missing number is NaN."""

    type: np.dtype[Any]
    depth: int = 0
    """How many levels of lists hold its values."""

    def array(self, cells: Any) -> NDArray[Any]:
        """Lists of one length come as a second axis, and others as `Listed` objects."""
        if self.depth and isinstance(cells, list):
            return np.fromiter(cells, object, len(cells))
        return np.asarray(cells, self.type)


TEXT, COUNT, NUMBER = (Column(np.dtype(kind)) for kind in (object, np.int64, np.float64))


def shared_length(a: Ids, b: Ids) -> int:
    """Counts the leading elements that are equal."""
    length = min(len(a), len(b))
    (differing,) = np.nonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
