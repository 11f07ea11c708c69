"""Runs the reference once and keeps its head, then runs each candidate against that."""

import gc
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orjson

from logitd._backends.readouts import Head
from logitd._batch.compare.departures import Departure, Departures
from logitd._batch.compare.models import Entrant, Models
from logitd._batch.compare.spool import Records, Rows
from logitd._batch.compare.statistics import Mean, Quantiles, kl_figures
from logitd._batch.compare.works import (
    CandidateService,
    Compared,
    Comparing,
    Failed,
    Found,
    Recorded,
    Recording,
    ratios,
)
from logitd._batch.documents import Document, Scoring, prefix_labels
from logitd._batch.journal import Journal, outcomes
from logitd._batch.migrations.files import migrate_journal, with_earlier_prefix
from logitd._batch.resume import cannot_resume, with_pinned_prefix
from logitd._batch.runner import IN_FLIGHT, LocalRunner, Opener, Runner, for_batches
from logitd._batch.work import Outcome, Work
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._scoring.windows import Tally, Windows
from logitd._serving.local import LocalService

SPREAD = (0.01, 0.25, 0.5, 0.75, 0.99, 1.0)

Follow = Callable[[Runner, Iterator[Outcome]], None]
"""Takes one model's outcomes, a document at a time, to the end. Their data are output lines."""
Spread = Callable[[Options, Opener], Runner]
"""Opens a runner whose workers are other processes."""


class Findings(NamedTuple):
    """What a candidate's run found."""

    figures: Json
    """The fields of `Candidate`."""
    spread: dict[float, float]
    """KL at the quantiles of `SPREAD`."""
    departures: list[Departure]


class Keeping(NamedTuple):
    """What lets a run be resumed."""

    journal: Journal
    settings: Json


def states_path(output: Path) -> Path:
    return Path(f"{output}.states")


class Run:
    """Call `record`, and then `compare_next` for each candidate."""

    _windows: Windows
    _states: Rows
    _about: Json

    def __init__(
        self, models: Models, keeping: Keeping | None = None, spread: Spread | None = None
    ) -> None:
        self.models = models
        self.findings: list[Findings] = []
        self._keeping, self._spread = keeping, spread
        self._journal = keeping.journal if keeping else None
        self._travels = spread is not None
        self._head: Head | None = None
        self._tally = Tally()
        self._spools = ExitStack()
        self._documents = self._spools.enter_context(closing(Records[Recorded | Json]()))

    def record(
        self,
        documents: Callable[[Scoring], Iterator[Document]],
        window: int | None,
        stride: int | None,
        prefix_token: str | int | None,
        follow: Follow,
    ) -> Json | None:
        """Returns the journal's summary instead, if that is of a finished run."""
        options, service = with_earlier_prefix(self.models.reference.options, self._journal), None
        if self._spread is None:
            service = LocalService(for_batches(options))
            runner: Runner = self._local_runner(service)
        else:
            runner = self._spread(options, LocalRunner.open)
        with closing(runner):
            self._windows = windows = Windows.choose(runner.model, window, stride)
            scoring = Scoring(windows, prefix_token)
            prefix = prefix_labels(runner, scoring)
            self._about = {"window": windows.size, "stride": windows.stride, **prefix}
            if (summary := self._begin(runner)) is None:
                works = (
                    Recording(d, windows, self._states, self._travels) for d in documents(scoring)
                )
                with closing(self._recorded(runner, works)) as each:
                    follow(runner, each)
                self._head = service.close_but_for_head() if service else None
                return None
        for number, candidate in enumerate(self.models.candidates, 1):
            opening = self._spread or (lambda options, opener: opener(options))
            with closing(opening(candidate.options, LocalRunner.open)) as runner:
                self._use_model(number, runner)
        return summary

    def compare_next(self, follow: Follow) -> None:
        gc.collect()  # The model before may be held by a cycle.
        number, window = len(self.findings) + 1, self._windows.size
        candidate = self.models.candidates[number - 1]
        with closing(self._open(candidate)) as runner, closing(Records[bytes]()) as spool:
            if (context := runner.model.full_context) is not None and context < window:
                raise LoadError(
                    f"The window is {window:,} tokens, and the context of {candidate.name} holds "
                    f"{context:,}. Give a smaller window."
                )
            self._use_model(number, runner)
            totals = _Totals(Mean(window), Quantiles(spool), Departures(self.models.vocabulary))
            with closing(self._compared(runner, number, totals)) as each:
                follow(runner, each)
            self.findings.append(totals.findings(candidate))

    def figures(self) -> Json:
        """The fields of `Comparison`."""
        return {
            "reference": self.models.reference.name,
            "reference_bytes": self.models.reference.bytes,
            "reference_perplexity": self._tally.figures()["perplexity"],
            "tokens": self._tally.tokens,
            **self._about,
            "candidates": [findings.figures for findings in self.findings],
        }

    def close(self) -> None:
        self._head = None
        self._spools.close()

    def _local_runner(self, service: LocalService) -> LocalRunner:
        # The torch backend's rounding depends on the batch. With one document at a time, a
        # model meets the same batches again, and so agrees with itself exactly.
        is_serial = self.models.has_twin and service.backend.name == "torch"
        return LocalRunner(service, 1 if is_serial else IN_FLIGHT)

    def _open(self, candidate: Entrant) -> Runner:
        if self._spread is None:
            assert self._head is not None
            return self._local_runner(CandidateService(for_batches(candidate.options), self._head))
        opener = partial(_open_beside, self.models.reference.options)
        return self._spread(candidate.options, opener)

    def _begin(self, runner: Runner) -> Json | None:
        path = None
        if self._keeping is not None:
            journal, settings = self._keeping
            settings = with_pinned_prefix(settings | self._about, runner.model)
            migrate_journal(journal, settings, runner, None)
            summary = journal.begin(settings)
            self._use_model(0, runner)
            if summary is not None:
                return summary
            if journal.resumable:
                path = states_path(journal.output)
                if not journal.has_results:
                    path.unlink(missing_ok=True)
        self._states = self._spools.enter_context(closing(Rows(path)))
        return None

    def _use_model(self, number: int, runner: Runner) -> None:
        if self._journal is not None:
            self._journal.use_model(number, runner)

    def _recorded(self, runner: Runner, works: Iterator[Work]) -> Generator[Outcome, None, None]:
        with closing(outcomes(runner, works, self._journal)) as ended:
            for outcome in ended:
                if (recorded := outcome.detail) is None:
                    record = orjson.loads(outcome.data)
                    if "error" in record:
                        self._documents.append(record)
                        yield outcome._replace(failed=True)
                        continue
                    recorded = Recorded.from_record(record)
                    self._check_states(recorded, record["checksum"])
                self._documents.append(recorded)
                self._tally += recorded.tally
                yield outcome._replace(warnings=recorded.labels.get("warnings", ()))

    def _check_states(self, recorded: Recorded, checksum: int) -> None:
        assert self._journal is not None
        if self._states.checksum(recorded.first_row, recorded.tally.tokens) != checksum:
            output = self._journal.output
            raise cannot_resume(output, f"{states_path(output)} is missing or damaged")

    def _compared(
        self, runner: Runner, number: int, totals: "_Totals"
    ) -> Generator[Outcome, None, None]:
        model = self.models.candidates[number - 1].name
        waiting: deque[Recorded | Json] = deque()

        def works() -> Iterator[Work]:
            for document in self._documents:
                waiting.append(document)
                if isinstance(document, Recorded):
                    yield Comparing(document, self._windows, self._states, model, self._travels)
                else:
                    yield Failed(document, model)

        first = number * len(self._documents)
        with closing(outcomes(runner, works(), self._journal, first)) as ended:
            for outcome in ended:
                document = waiting.popleft()
                if (found := outcome.detail) is None:
                    record = orjson.loads(outcome.data)
                    if "error" in record:
                        yield outcome._replace(failed=True)
                        continue
                    found = Found.from_record(record)
                assert isinstance(document, Recorded)
                totals.add(Compared.of(document, found.scores, found.kl))
                yield outcome._replace(data=wire.dumps(found.row) + b"\n")


def _open_beside(reference: Options, options: Options) -> LocalRunner:
    """Opens a candidate in a worker, which has to get the reference's head for itself."""
    options = for_batches(options)
    model, revision, adapter = reference.model, reference.revision, reference.adapter
    with LocalService(replace(options, model=model, revision=revision, adapter=adapter)) as service:
        head = service.close_but_for_head()
    gc.collect()
    return LocalRunner(CandidateService(options, head))


class _Totals:
    """Over the documents that both models scored."""

    def __init__(self, mean: Mean, quantiles: Quantiles, departures: Departures) -> None:
        self._mean, self._quantiles, self._departures = mean, quantiles, departures
        self._tally = self._reference_tally = Tally()
        self._agreed = 0

    def add(self, document: Compared) -> None:
        self._mean.add(document.kl)
        self._quantiles.add(document.kl)
        self._departures.add(document)
        self._tally += document.tally
        self._reference_tally += document.recorded.tally
        self._agreed += document.agreed

    def findings(self, candidate: Entrant) -> Findings:
        spread = self._quantiles.at(SPREAD)
        figures = {
            "model": candidate.name,
            "bytes": candidate.bytes,
            "tokens": self._tally.tokens,
            "kl": kl_figures(self._mean, spread),
            **ratios(self._tally, self._reference_tally, self._agreed),
        }
        return Findings(figures, spread, self._departures.greatest)
