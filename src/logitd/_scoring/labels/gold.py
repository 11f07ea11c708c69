"""Finds the option that a gold label names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown


class Options(NamedTuple):
    texts: tuple[str, ...]
    names: tuple[str, ...]
    """Of their columns, if each has one."""


def _loosely(label: str) -> str:
    """Without what tools change in passing. pandas writes 1 as 1.0 in a column that has a blank."""
    return re.sub(r"(?<=\d)\.0\Z", "", unicodedata.normalize("NFKC", label).casefold().strip())


def _among(gold: str, names: Sequence[str]) -> int | None:
    if gold in names:
        return names.index(gold)
    key = _loosely(gold)
    found = [number for number, name in enumerate(names) if _loosely(name) == key]
    return found[0] if len({names[number] for number in found}) == 1 else None


class GoldReader:
    """With a row's own options, a label may be a text, a column's name or an index.

    Where those readings differ in a row, the one that fits most rows of the table decides.
    """

    def __init__(self, labels: Sequence[str], values: Sequence[str]) -> None:
        self._labels, self._values = labels, values
        self._fits = Counter[str]()
        self._has_zero = self._has_one_past = False

    def survey(self, gold: str, options: Options) -> None:
        readings = self._readings(gold.strip(), options)
        self._fits.update(readings.keys())
        self._has_zero |= readings.get("index") == 0
        self._has_one_past |= not readings and _loosely(gold) == str(len(options.texts))

    def check(self, where: str) -> None:
        """Refuse labels that count from 1, most of which would pass for the next option's."""
        is_by_index = self._fits["index"] > max(self._fits["text"], self._fits["name"])
        if self._has_one_past and is_by_index and not self._has_zero:
            raise RequestError(
                f"The gold labels of {where} seem to count the options from 1, where an index "
                "counts from 0. List them in `gold_values`, as 1,2.",
                "gold_values",
            )

    def read(self, gold: str, options: Options) -> int | str:
        """Give the option's number. Only among plain labels is one that names none no error."""
        if not (gold := gold.strip()):
            return ""
        readings = self._readings(gold, options)
        most = max(map(self._fits.__getitem__, readings), default=0)
        numbers = {number for way, number in readings.items() if self._fits[way] == most}
        if len(numbers) == 1:
            return numbers.pop()
        if numbers:
            ways = " and by ".join(readings)
            problem = f"names different options by {ways}. Say which is meant with gold values"
        elif self._labels and not self._values:
            return gold
        else:
            problem = "names none of the options"
        raise RequestError(f"The gold label {shown(gold)} {problem}.", "gold")

    def _readings(self, gold: str, options: Options) -> dict[str, int]:
        count = len(options.texts)
        ways = {"text": options.texts}
        if self._values:
            ways = {"value": tuple(self._values[:count])}
        elif not self._labels:
            ways |= {"name": options.names, "index": tuple(map(str, range(count)))}
        found = {way: _among(gold, names) for way, names in ways.items()}
        return {way: number for way, number in found.items() if number is not None}
