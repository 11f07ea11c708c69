"""Drives `lm.classify`: Python's tables as rows, and a classifier over them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from logitd._entrypoints.python import inputs
from logitd._entrypoints.python.classifications import Classifications
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.validation import shown
from logitd._scoring.labels.asking import FIELD, Asking
from logitd._scoring.labels.calibration import calibrate
from logitd._scoring.labels.classifier import Classifier, Labellings
from logitd._scoring.labels.grading import Grades
from logitd._scoring.labels.items import Cells, Item, Rows
from logitd._scoring.labels.plan import LabellingPlan
from logitd._scoring.texts import refuse_first
from logitd._tables.readers.base import TableOptions, no_column

Table = Any
"""Strings, a DataFrame or mappings. Labelled rows may also be pairs, or a file."""

_AT_ONCE = 256


class PythonRows(Rows):
    def __init__(self, table: Table, name: str, field: str | None, asking_field: bool) -> None:
        self.name = name
        given = (
            table.to_dict("records") if hasattr(table, "columns") else inputs.several(table, name)
        )
        self._rows = [self._row(each, number, field or FIELD) for number, each in enumerate(given)]
        names = table.columns if hasattr(table, "columns") else (n for r in self._rows for n in r)
        self.columns = list(dict.fromkeys(map(str, names))) or [field or FIELD]
        self.field = self.column(field) if field else self.find(FIELD) if asking_field else None

    def _row(self, given: object, number: int, field: str) -> Json:
        match given:
            case Mapping():
                return {str(name): cell for name, cell in given.items()}
            case str():
                return {field: given}
            case (text, label) if self.name != "texts" and not isinstance(text, Mapping):
                return {field: text, "label": label}
            case list():  # Messages or ids, which only a classification head takes.
                return {field: given}
        message = f"{self.place(number)} should be a string or a row, not {shown(given)}."
        raise RequestError(message, self.name)

    def add(self, name: str, cells: Sequence[Any]) -> str:
        """Add a column that was given apart from the rows."""
        if len(cells) != len(self._rows):
            message = f"`{name}` has {len(cells):,} items, for {len(self._rows):,} texts."
            raise RequestError(message, name)
        self.columns = list(dict.fromkeys([*self.columns, name]))
        for row, cell in zip(self._rows, cells, strict=True):
            row[name] = cell
        return name

    def cells(self, columns: Sequence[str], lists: str | None) -> Iterator[Cells | RequestError]:
        return ({name: inputs.plain(row.get(name)) for name in columns} for row in self._rows)

    def place(self, number: int) -> str:
        return f"{self.name}[{number}]"

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise RequestError(str(no_column(name, self.columns, f"`{self.name}`")), self.name)
        return found


def planned(
    texts: Table, field: str | None, keywords: Json, labelled: Mapping[str, Table], limit: int
) -> LabellingPlan:
    """`keywords` are those of `Asking`, as the caller gave them."""
    wording = str(keywords["prompt"])
    asks_field = keywords["prompt"] is None or f"{{{FIELD}}}" in wording
    match texts:
        case [{"role": _, "content": _}, *_] if keywords["classes"] and field is None:
            texts = [texts]
    rows, given = PythonRows(texts, "texts", field, asks_field), dict(keywords)
    if (choices := given["choices"]) is not None:
        each = inputs.several(choices, "choices")
        is_named = all(isinstance(name, str) for name in each) and each
        given["choices"] = tuple(each if is_named else [rows.add("choices", each)])
    if not isinstance(given["gold"], str | None):
        given["gold"] = rows.add("gold", inputs.several(given["gold"], "gold"))
    if given["labels"] is not None:
        given["labels"] = tuple(inputs.strings(given["labels"], "labels"))
    if given["gold_values"] is not None:
        given["gold_values"] = tuple(map(str, inputs.several(given["gold_values"], "gold_values")))
    asking = Asking(**{name: value for name, value in given.items() if value is not None})

    def opened(name: str, table: Table) -> Rows | None:
        if not isinstance(table, str | os.PathLike):
            return None if table is None else PythonRows(table, name, field, asks_field)
        from logitd._batch.classify.rows import FileRows
        from logitd._tables.source import InputFile

        source = files.enter_context(closing(InputFile(os.fspath(table), None)))
        return FileRows.open(source, TableOptions(field=field), limit, asking)

    with ExitStack() as files:
        try:
            return LabellingPlan(asking, rows, *(opened(*each) for each in labelled.items()))
        except (LoadError, OSError) as error:
            raise RequestError(str(error)) from None


def classified(
    service: Service, plan: LabellingPlan, classifier: Classifier, index: Any
) -> Steps[tuple[Classifications, Grades]]:
    """A row that cannot be read is refused before any runs."""
    items, labels, warnings = list(plan.reader.items()), classifier.asking.labels, plan.warnings
    refuse_first({n: each for n, each in enumerate(items) if isinstance(each, RequestError)})
    figures = None
    if plan.calibrating:
        done = yield from _labelled(service, classifier, plan.calibrating, "calibrate")
        pairs = zip(done.answers.values(), plan.calibrating, strict=True)
        graded = [(answer.probabilities, int(item.gold)) for answer, item in pairs]
        calibration, more = calibrate(graded, labels, plan.guarantee)
        classifier, warnings = replace(classifier, calibration=calibration), warnings + more
        figures = calibration.figures(labels, plan.guarantee)
    sound = [item for item in items if isinstance(item, Item)]
    done, grades = (yield from _labelled(service, classifier, sound, "texts")), Grades(labels)
    for item, answer in zip(sound, done.answers.values(), strict=True) if plan.gold else ():
        grades.add(item, answer)
    results = Classifications(sound, done, classifier, index, warnings)
    results.calibration, results.grades = figures, grades.figures() if plan.gold else None
    return results, grades


def _labelled(
    service: Service, classifier: Classifier, items: Sequence[Item], name: str
) -> Steps[Labellings]:
    """A part at a time, so that an item that fails does so before all the rest have run."""
    whole = Labellings()
    # Those that start alike run while their start is cached.
    order = sorted(range(len(items)), key=lambda number: items[number].opening)
    for numbers in _parts(order):
        done = yield from classifier.run(service, [items[number] for number in numbers])
        refuse_first({numbers[place]: error for place, error in done.errors.items()}, name)
        whole.answers |= {numbers[place]: answer for place, answer in done.answers.items()}
        whole.warnings |= {numbers[place]: some for place, some in done.warnings.items()}
    whole.answers = dict(sorted(whole.answers.items()))
    return whole


def _parts(numbers: list[int]) -> Iterable[list[int]]:
    return (numbers[first : first + _AT_ONCE] for first in range(0, len(numbers), _AT_ONCE))
