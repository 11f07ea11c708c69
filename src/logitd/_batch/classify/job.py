"""Runs `classify` over files, for one model or for two in turn."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from logitd._arrays import TEXT
from logitd._batch.backlog import Backlog
from logitd._batch.classify.rows import FileRows
from logitd._batch.journal import Keep
from logitd._batch.prefixes import opening_of
from logitd._batch.rows.chunks import Measured, chunks
from logitd._batch.rows.entries import Entry
from logitd._batch.rows.jobs import begin_rows, finish_rows, written
from logitd._batch.rows.measures import LabelMeasure
from logitd._batch.rows.table import Files, Table
from logitd._batch.run import Run
from logitd._batch.runner import Runner
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._opening import check_model
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._scoring.labels.asking import BRACES, Asking
from logitd._scoring.labels.calibration import Calibration, Graded, calibrate
from logitd._scoring.labels.classifier import UNINFORMATIVE
from logitd._scoring.labels.grading import Grades
from logitd._scoring.labels.items import Item
from logitd._scoring.labels.plan import LabellingPlan
from logitd._tables.readers.base import Row
from logitd._tables.source import InputFile

_NO_ROW = Row("", 0, "", {}, 0)


class Besides(NamedTuple):
    """The labelled files, and the second model."""

    examples: str | None = None
    calibrate: str | None = None
    against: str | None = None


class FileClassification:
    """Creating it reads all the files, and refuses what it can without a model."""

    def __init__(
        self, run: Run, files: Files, options: Options, asking: Asking, besides: Besides
    ) -> None:
        if len({label.lower() for label in asking.labels}) < len(asking.labels):
            raise LoadError("Two of --labels differ only in case, which a table's columns cannot.")
        self._run, self._asking, self._models = run, asking, [options]
        if besides.against is not None:
            self._models.append(options.for_other(besides.against))
        reading, encoding = files.options, files.options.encoding
        sources = [p and run.enter_context(closing(InputFile(p, encoding))) for p in besides[:2]]
        needed = [*BRACES.findall(asking.wording), *asking.choices, *filter(None, [asking.gold])]
        self._table = table = Table(
            run,
            files,
            self._models,
            Keep.ALL,
            needed=needed,
            refuses_lines=True,
            fields=asking.fields,
            others=[source for source in sources if source],
        )
        self._rows = FileRows(table.corpus, reading, asking)
        limit = options.limits.max_body_size
        labelled = (FileRows.open(s, reading, limit, asking) if s else None for s in sources)
        self.plan = LabellingPlan(asking, self._rows, *labelled)
        run.display.warn(self.plan.warnings)
        table.entries = self._entries
        for other in self._models[1:]:
            if self.plan.gold is None:
                raise LoadError("--against compares two accuracies, so the input needs --gold.")
            check_model(other)
        self.failed = 0

    def run(self) -> Json:
        """Returns the figures: the grades, the calibration, and the second model's."""
        run, table = self._run, self._table
        results: list[tuple[Json, Grades]] = []
        for number, options in enumerate(self._models):
            own = run.with_prefix(options) if number == 0 else options
            with closing(run.open_runner(own)) as runner:
                self._begin(number, runner)
                if table.stored is None:
                    results.append(self._label(number, runner))
        figures = results[0][0] if results else {}
        for other, grades in results[1:]:
            figures["against"] = other | results[0][1].against(grades)
        summary = finish_rows(run, table, "row", {"failed": self.failed, "figures": figures})
        self.failed = summary["failed"]
        return dict(summary["figures"])

    def _entries(self) -> Iterator[Entry]:
        reader, wanted = self.plan.reader, self.plan.reader.wanted
        for row in self._table.corpus.rows():
            yield _entry(row, reader.item(self._rows.cells_of(row, *wanted)))

    def _begin(self, number: int, runner: Runner) -> None:
        asking, plan, measure = self._asking, self.plan, LabelMeasure(self.plan.classifier)
        if number:
            runner.apply(measure.check)
            if self._run.destination is not None:
                self._run.destination.use_model(number, runner)
            return
        names = "question", "prompt", "orderings", "join", "parse_special"
        settings = {"command": "classify", "labels": list(asking.labels), "gold": plan.gold}
        settings |= {name: getattr(asking, name) for name in names}
        more = {
            "choices": list(asking.choices),
            "gold_values": list(asking.gold_values),
            "examples": _digest(plan.classifier.examples),
            "calibrate": _digest(plan.calibrating),
            "max_error": plan.guarantee and list(plan.guarantee),
            "against": [each.model for each in self._models[1:]],
        }
        is_paired = len(self._models) > 1
        columns = ({"model": TEXT} if is_paired else {}) | plan.classifier.column_types()
        begin_rows(self._table, runner, measure, settings | more, columns, reorders=is_paired)

    def _label(self, number: int, runner: Runner) -> tuple[Json, Grades]:
        run, plan, labels = self._run, self.plan, self._asking.labels
        about = {"model": runner.model.name} if len(self._models) > 1 else {}
        calibration = self._calibration(number, runner) if plan.calibrating else None
        classifier = replace(plan.classifier, calibration=calibration)
        grades, uninformative, abstained = Grades(labels), 0, 0
        measure, turn = LabelMeasure(classifier), (number, len(self._models))
        for entries, measured in written(run, self._table, runner, measure, "row", about, turn):
            codes = [warning["code"] for some in measured.warnings.values() for warning in some]
            uninformative += codes.count(UNINFORMATIVE)
            abstained += int(sum(measured.columns.get("abstain", ())))
            if plan.gold is not None:
                answers = classifier.answers(measured.columns)
                for place, entry in enumerate(entries):
                    if place in measured.errors:
                        grades.fail()
                    else:
                        grades.add(entry.text, next(answers))
        self.failed += run.summary.failed
        figures: Json = about | ({} if plan.gold is None else grades.figures())
        figures |= (
            {"calibration": calibration.figures(labels, plan.guarantee)} if calibration else {}
        )
        figures |= {"abstained": abstained} if plan.guarantee else {}
        return figures | ({UNINFORMATIVE: uninformative} if uninformative else {}), grades

    def _calibration(self, number: int, runner: Runner) -> Calibration:
        """A resumed run keeps the one that its kept results have."""
        run, plan = self._run, self.plan
        saved = run.journal.state.get("calibrations", []) if run.journal else []
        if number < len(saved):
            return Calibration(*saved[number])
        graded = list(self._graded(runner))
        calibration, warnings = calibrate(graded, self._asking.labels, plan.guarantee)
        run.display.warn(warnings)
        if run.journal is not None:
            run.journal.update({"calibrations": [*saved, list(calibration)]})
        return calibration

    def _graded(self, runner: Runner) -> Iterator[Graded]:
        items, classifier, display = self.plan.calibrating, self.plan.classifier, self._run.display
        entries = (_entry(_NO_ROW, item) for item in items)
        works = list(chunks(entries, LabelMeasure(classifier), lambda place: None))
        with (
            display.progress("rows to calibrate by", len(items), runner.activity) as advance,
            closing(runner.run(enumerate(works), Backlog())) as outcomes,
        ):
            for work, outcome in zip(works, outcomes, strict=True):
                measured: Measured = outcome.detail
                for n, answer in zip(
                    measured.source, classifier.answers(measured.columns), strict=True
                ):
                    yield answer.probabilities, work.entries[n].text.gold
                for error in measured.errors.values():
                    message = f"A row to calibrate by was left out: {error}"
                    display.warn([{"code": "row_left_out", "message": message}])
                advance(work.span)


def _entry(row: Row, item: Item | RequestError) -> Entry:
    if isinstance(item, RequestError):
        return Entry([row], item)
    return Entry([row], item, sum(map(len, item.cells)), opening_of(item.opening))


def _digest(items: Sequence[Item]) -> str | None:
    data = wire.dumps([list(item) for item in items])
    return hashlib.sha256(data).hexdigest() if items else None
