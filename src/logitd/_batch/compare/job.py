"""Runs a comparison over files, or over texts from Python."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from logitd._arrays import COUNT, NUMBER, TEXT
from logitd._batch.compare.models import Against, survey
from logitd._batch.compare.passes import Passes
from logitd._batch.compare.states import STATES_MARK, states_path
from logitd._batch.journal import Keep
from logitd._batch.options import RunOptions
from logitd._batch.rows.measures import ScoreMeasure
from logitd._batch.rows.table import Files, Table
from logitd._batch.run import Run, SideFile
from logitd._batch.runner import Runner
from logitd._batch.summary import Display
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._interface.texts import Text
from logitd._protocol.errors import RequestError
from logitd._scoring.windows import Windowing
from logitd._tables.layout import FAILURE, LOCATION, Batch, document_name
from logitd._tables.saving import is_stream

_LISTED_FAILURES = 20
_KL = [f"kl.{name}" for name in ("mean", "stderr", "median", "p99", "max")]
_COLUMNS = {
    **LOCATION,
    "prefix_token": TEXT,
    "prefix_token_id": COUNT,
    "model": TEXT,
    "tokens": COUNT,
    **dict.fromkeys([*_KL, "perplexity", "perplexity_ratio", "top_agreement"], NUMBER),
    "warnings": TEXT,
    **FAILURE,
}


class FileComparison:
    """What it has found stays readable if a later candidate cannot run."""

    def __init__(
        self, run: Run, files: Files, options: Options, against: Against, windowing: Windowing
    ) -> None:
        self._run, self._states = run, None
        if (output := run.options.file) is not None and not is_stream(output):
            self._states = states_path(output)
            run.side_files.append(SideFile(self._states, "file of hidden states", STATES_MARK))
        everyone = [options, *(replace(options, model=name) for name in against.models)]
        self._table = Table(run, files, everyone, Keep.ALL, passed=["id"])
        self.passes = Passes(run, survey(options, against), windowing, self._states)
        self.figures: Json = {}
        """The fields of `Comparison`, once a candidate has run."""
        self.failed = 0
        self.failures: list[tuple[str, str]] = []
        """The name and the error of the first few."""

    def run(self, *, needs_passages: bool) -> None:
        run, table, passes = self._run, self._table, self.passes
        run.display.say(f"Reference: {passes.models.reference.name}")
        stored: Json | None = None

        def begin(runner: Runner) -> bool:
            nonlocal stored
            names = [candidate.name for candidate in passes.models.candidates]
            settings = {"command": "compare", "against": names, **passes.about}
            job = table.job_of(ScoreMeasure(passes.scoring, None))
            table.begin(settings, runner, _COLUMNS, job, reorders=len(names) > 1)
            has_results = run.journal is not None and run.journal.span_at(0) is not None
            stored = None if needs_passages and has_results else table.stored
            return stored is None

        deque(passes.record((entry.text for entry in table.entries()), begin), maxlen=0)
        for number, candidate in enumerate(passes.models.candidates, 1):
            if stored is not None:
                passes.check(number)
                continue
            run.display.say(
                f"Candidate {number} of {len(passes.models.candidates)}: {candidate.name}"
            )
            labels = map(table.layout.labels, table.corpus.rows())
            with closing(passes.compare(number, labels)) as results:
                for result in results:
                    self._write(result)
            self.figures = passes.figures()
        if stored is not None:
            run.display.say(f"{run.options.file} is already whole.")
            self.figures, self.failed = stored["figures"], stored["failed"]
        table.finish({"failed": self.failed, "figures": self.figures})
        if self._states is not None:
            self._states.unlink(missing_ok=True)

    def _write(self, result: Json) -> None:
        if "error" in result:
            self.failed += 1
            if len(self.failures) < _LISTED_FAILURES:
                name = f"{document_name(result)} with {result['model']}"
                self.failures.append((name, result["error"]))
                self._run.display.say(f"{name} failed: {result['error']}")
        elif not self._table.format.is_jsonl:
            result = result | {f"kl.{name}": value for name, value in result["kl"].items()}
        self._table.writer.write(Batch([result], 0))


def compare_texts(
    options: Options, against: Against, texts: Iterable[Text], windowing: Windowing
) -> Json:
    """Give the fields of `Comparison`. A text that fails raises `RequestError`."""

    def refuse_failures(results: Iterator[Json], model: str) -> None:
        for index, result in enumerate(results):
            if "error" in result:
                message = f"{model}, texts[{index}]: {result['error']}"
                raise RequestError(message, "texts", result["code"], result["status"])

    with Run(RunOptions(), Display()) as run:
        passes = Passes(run, survey(options, against), windowing)
        with closing(passes.record(texts)) as results:
            refuse_failures(results, passes.models.reference.name)
        for number, candidate in enumerate(passes.models.candidates, 1):
            with closing(passes.compare(number)) as results:
                refuse_failures(results, candidate.name)
        return passes.figures()
