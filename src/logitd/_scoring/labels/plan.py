"""Everything about a classification that is settled, or refused, before a model runs."""

from collections.abc import Iterator
from contextlib import suppress

from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown
from logitd._scoring.labels.asking import DEFAULT_CONFIDENCE, Asking
from logitd._scoring.labels.calibration import Guarantee, check_size
from logitd._scoring.labels.classifier import Classifier
from logitd._scoring.labels.items import Item, ItemReader, Rows, Wording


class LabellingPlan:
    def __init__(
        self, asking: Asking, rows: Rows, examples: Rows | None, calibrating: Rows | None
    ) -> None:
        self._asking = asking
        if asking.classes and examples:
            raise RequestError("A classification head is shown no `examples`.", "examples")
        if calibrating:
            asking.check_exclusive("calibrate")
        self._wording = Wording(asking, rows)
        self.warnings = self._wording.warnings
        self.reader = ItemReader(asking, self._wording, rows)
        self.gold = self._gold_column(rows, [each for each in (examples, calibrating) if each])
        """The input's column. Beside labelled files, the input need not have it."""
        if self.gold is not None:
            self.reader.grade_by(self.gold).check(rows.name)
        elif asking.gold_values and not (examples or calibrating):
            raise RequestError(
                "`gold_values` are those of a `gold` column. Name it.", "gold_values"
            )
        shots = tuple(self._labelled(examples)) if examples else ()
        if examples and not shots:
            raise RequestError(f"{examples.name} has no labelled rows to show.", "examples")
        self.classifier = Classifier.of(asking, shots)
        self.guarantee = None
        if asking.max_error is not None:
            if calibrating is None:
                message = "`max_error` needs labelled rows to set its threshold by: `calibrate`."
                raise RequestError(message, "max_error")
            self.guarantee = Guarantee(asking.max_error, asking.confidence or DEFAULT_CONFIDENCE)
        self.calibrating: list[Item] = []
        if calibrating:
            # The model is shown the answers of its examples, so they would flatter it.
            seen = {shot[:-1] for shot in shots}
            self.calibrating = [i for i in self._labelled(calibrating) if i[:-1] not in seen]
            check_size(len(self.calibrating), self.guarantee, calibrating.name)

    def _gold_column(self, rows: Rows, others: list[Rows]) -> str | None:
        gold = self._asking.gold
        if gold is None or (not rows.find(gold) and any(each.find(gold) for each in others)):
            return None
        return rows.column(gold)

    def _labelled(self, rows: Rows) -> Iterator[Item]:
        """The items that have a gold label. A flaw is refused, since all other rows rest on it."""
        reader, gold = ItemReader(self._asking, self._wording, rows), self._asking.gold
        column = (gold and rows.find(gold)) or self._label_column(reader, rows)
        reader.grade_by(column).check(rows.name)
        for number, item in enumerate(reader.items()):
            if isinstance(item, RequestError):
                raise RequestError(f"{rows.place(number)}: {item.message}")
            if isinstance(item.gold, int):
                yield item
            elif item.gold:
                raise RequestError(
                    f"{rows.place(number)}: The gold label {shown(item.gold)} is not in `labels`. "
                    "If the column has other names for them, list those in `gold_values`."
                )

    def _label_column(self, reader: ItemReader, rows: Rows) -> str:
        """The one unused column in which most cells name an option."""
        found = []
        for column in (name for name in rows.columns if name not in reader.used):
            with suppress(RequestError):
                reader.grade_by(column).check(rows.name)
                golds = [None if isinstance(i, RequestError) else i.gold for i in reader.items()]
                known = sum(isinstance(gold, int) for gold in golds)
                found += [column] * (2 * known > len(golds))
        if len(found) != 1:
            named = " or ".join(map(repr, found))
            advice = f", which may be {named}" * bool(found)
            raise RequestError(f"Name the column of {rows.name} with the labels in `gold`{advice}.")
        return found[0]
