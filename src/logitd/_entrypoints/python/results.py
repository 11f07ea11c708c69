"""What the results for many texts share."""

import copy
import operator
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar, overload

from numpy.typing import NDArray

from logitd._arrays import Listed, Places
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.warnings import Warnings
from logitd._reports.notebook import count

if TYPE_CHECKING:
    import pandas

_Item = TypeVar("_Item")
_MOST_LISTED = 10


class Results(Sequence[_Item]):
    """A result for each text. A slice is a view, whose texts keep their numbers."""

    def __init__(self, size: int, index: Any) -> None:
        self._numbers = range(size)
        self._index = index
        """That of the Series that held the texts, or None."""

    @abstractmethod
    def _item(self, number: int) -> _Item: ...

    @abstractmethod
    def _warnings_of(self, number: int) -> Sequence[Mapping[str, str]]: ...

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, key: SupportsIndex) -> _Item: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: SupportsIndex | slice) -> _Item | Self:
        if isinstance(key, slice):
            view = copy.copy(self)
            view._numbers = self._numbers[key]
            return view
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"There is no text {key} among {len(self):,}.")
        return self._item(self._numbers[key])

    @property
    def warnings(self) -> list[ReplyWarning]:
        """Those of all the texts, each once."""
        warnings = Warnings()
        for number in self._numbers:
            warnings.extend(self._warnings_of(number))
        return [ReplyWarning(**warning) for warning in warnings.listed()]

    def __repr__(self) -> str:
        lines = [f"<{type(self).__name__}: {count(len(self), 'text')}>"]
        lines += [f"{number}: {item!r}" for number, item in enumerate(self[:_MOST_LISTED])]
        lines += ["..."] * (len(self) > _MOST_LISTED)
        return "\n".join(lines + [f"Warning: {warning.message}" for warning in self.warnings])


def frame(
    numbers: Places, columns: Mapping[str, NDArray[Any]], index: Any, places: Places | None = None
) -> "pandas.DataFrame":
    """`numbers` says which text each row belongs to, and `places` which label, if that differs."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas needs pandas: pip install pandas") from error

    cells = {name: _cells(each) for name, each in columns.items()}
    labels = None if index is None else index.take(numbers if places is None else places)
    return pandas.DataFrame({"document": numbers, **cells}, index=labels)


def _cells(column: NDArray[Any]) -> Any:
    if column.size and isinstance(column[0], Listed):
        return [cell.tolist() for cell in column]
    return column if column.ndim == 1 else list(column.copy())
