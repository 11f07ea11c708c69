"""Runs the reference once and keeps its head, then runs each candidate against that."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from logitd._backends.readouts import Head
from logitd._batch.compare.departures import Departure, Departures
from logitd._batch.compare.kl import Mean, Quantiles, kl_figures
from logitd._batch.compare.models import Contender, Models
from logitd._batch.compare.states import States
from logitd._batch.compare.works import (
    CandidateScores,
    CandidateService,
    Compared,
    Comparing,
    Failed,
    Recorded,
    Recording,
    ratios,
)
from logitd._batch.journal import cannot_resume
from logitd._batch.rows.measures import ScoreMeasure
from logitd._batch.run import Run
from logitd._batch.runner import IN_FLIGHT, LocalRunner, Runner, for_batches
from logitd._batch.spool import Spool
from logitd._batch.summary import RunSummary
from logitd._batch.work import Work
from logitd._interface.options import Options
from logitd._interface.service import Json, Service
from logitd._interface.texts import Text
from logitd._protocol.errors import LoadError, RequestError
from logitd._scoring.texts import Scoring
from logitd._scoring.totals import Tally
from logitd._scoring.windows import Windowing
from logitd._serving.local import LocalService
from logitd._tables.layout import document_name

SPREAD = (0.01, 0.25, 0.5, 0.75, 0.99, 1.0)


class Findings(NamedTuple):
    """What a candidate's run found."""

    figures: Json
    """The fields of `CandidateFigures`."""
    spread: dict[float, float]
    """KL at the quantiles of `SPREAD`."""
    departures: list[Departure]


class Passes:
    """Call `record`, and then `compare` for each candidate.

    In the journal, each document has a place for each model, the reference's first.
    """

    about: Json
    """The windows and the prefix token."""
    scoring: Scoring
    _states: States

    def __init__(
        self, run: Run, models: Models, windowing: Windowing, states: Path | None = None
    ) -> None:
        self._run, self.models, self._windowing, self._path = run, models, windowing, states
        self.findings: list[Findings] = []
        self._travels = run.options.ray is not None
        self._places = 1 + len(models.candidates)
        self._head: Head | None = None
        self._tally = Tally()
        self._documents = run.enter_context(closing(Spool[Recorded | Json]()))

    def record(
        self, texts: Iterable[Text | RequestError], begin: Callable[[Runner], bool] = bool
    ) -> Generator[Json, None, None]:
        """Run the reference, if `begin` says to. Yields each document's failure, or else {}."""
        options = self._run.with_prefix(self.models.reference.options)
        opener = partial(_open, is_serial=self._is_serial)
        with closing(self._run.open_runner(options, opener)) as runner:
            windows = self._windowing.windows(runner.model)
            self.scoring = Scoring(windows, self._windowing.prefix_token)
            self.about = windows.fields() | runner.apply(ScoreMeasure(self.scoring, None).check)
            if begin(runner):
                yield from self._recorded(runner, texts)

    def _recorded(self, runner: Runner, texts: Iterable[Text | RequestError]) -> Iterator[Json]:
        run = self._run
        if self._path is not None and not (run.journal and run.journal.is_resumed):
            self._path.unlink(missing_ok=True)
        self._states = run.enter_context(closing(States(self._path)))
        works = (
            Recording(number * self._places, text, self.scoring, self._states, self._travels)
            for number, text in enumerate(texts)
        )
        with closing(run.outcomes(runner, works, RunSummary("document"))) as ended:
            for work, outcome in ended:
                self._documents.append(recorded := outcome.detail)
                if isinstance(recorded, Recorded):
                    self._tally += recorded.tally
                    if outcome.kept:
                        self._check_states(work.place, recorded)
                yield recorded if outcome.failed else {}
        run.display.say(str(run.summary))
        self._head = None if self._travels else runner.apply(_head_of)

    def compare(
        self, number: int, labels: Iterable[Json] | None = None
    ) -> Generator[Json, None, None]:
        """Yield the nth candidate's result for each document, after that document's labels."""
        run, candidate = self._run, self.models.candidates[number - 1]
        with self._candidate(number) as runner, closing(Spool[bytes]()) as spool:
            mean, departures = Mean(self.scoring.windows.size), Departures(self.models.vocabulary)
            totals = _Totals(mean, Quantiles(spool), departures)
            works = self._comparisons(number, candidate.name)
            with closing(run.outcomes(runner, works, RunSummary("document"))) as ended:
                for (work, outcome), label in zip(ended, labels or repeat({}), strict=False):
                    if isinstance(found := outcome.detail, CandidateScores) and isinstance(
                        work, Comparing
                    ):
                        name = document_name(label) if label else ""
                        totals.add(Compared.of(work.recorded, found.scores, found.kl), name)
                    yield label | (found if outcome.failed else found.row)
            run.display.say(str(run.summary))
            self.findings.append(totals.findings(candidate))

    def check(self, number: int) -> None:
        """Refuse the nth candidate if it is not the one that a resumed run had."""
        with closing(self._run.open_runner(self.models.candidates[number - 1].options)) as runner:
            self._use(number, runner)

    def figures(self) -> Json:
        """The fields of `Comparison`."""
        warnings = self._run.display.warnings
        return {
            "reference": self.models.reference.name,
            "reference_bytes": self.models.reference.bytes,
            "reference_perplexity": self._tally.figures()["perplexity"],
            "tokens": self._tally.tokens,
            **self.about,
            "candidates": [findings.figures for findings in self.findings],
            **({"warnings": warnings} if warnings else {}),
        }

    @property
    def _is_serial(self) -> bool:
        return self.models.has_twin and not self._travels

    @contextmanager
    def _candidate(self, number: int) -> Iterator[Runner]:
        gc.collect()  # The model before may be held by a cycle.
        candidate, window = self.models.candidates[number - 1], self.scoring.windows.size
        reference = self._head or self.models.reference.options
        opener = partial(_open, reference=reference, is_serial=self._is_serial)
        with closing(self._run.open_runner(candidate.options, opener)) as runner:
            if (context := runner.model.full_context) is not None and context < window:
                raise LoadError(
                    f"The window is {window:,} tokens, and the context of {candidate.name} holds "
                    f"{context:,}. Give a smaller window."
                )
            self._use(number, runner)
            yield runner

    def _use(self, number: int, runner: Runner) -> None:
        if self._run.destination is not None:
            self._run.destination.use_model(number, runner)

    def _comparisons(self, number: int, model: str) -> Iterator[Work]:
        for index, document in enumerate(self._documents):
            place = index * self._places + number
            if isinstance(document, Recorded):
                yield Comparing(place, document, self.scoring, self._states, model, self._travels)
            else:
                yield Failed(place, document, model)

    def _check_states(self, place: int, recorded: Recorded) -> None:
        """A finished run deletes them, and only a candidate that has yet to run needs them."""
        journal = self._run.journal
        assert journal is not None
        if all(journal.span_at(place + number) for number in range(1, self._places)):
            return
        if self._states.checksum(recorded.first_row, recorded.tally.tokens) != recorded.checksum:
            raise cannot_resume(journal.output, f"{self._path} is missing or damaged")


def _open(
    options: Options, *, reference: Head | Options | None = None, is_serial: bool
) -> LocalRunner:
    """Open the reference, or given that, a candidate. A worker gets the head for itself."""
    options = for_batches(options)
    if isinstance(reference, Options):
        own = {name: getattr(reference, name) for name in ("model", "revision", "adapter", "dtype")}
        with LocalService(replace(options, **own)) as loaded:
            reference = loaded.close_but_for_head()
        del loaded
        gc.collect()
    service = LocalService(options) if reference is None else CandidateService(options, reference)
    # The torch backend's rounding depends on the batch. With one document at a time, a
    # model meets the same batches again, and so agrees with itself exactly.
    return LocalRunner(service, 1 if is_serial and service.backend.name == "torch" else IN_FLIGHT)


def _head_of(service: Service) -> Head:
    assert isinstance(service, LocalService)
    return service.close_but_for_head()


class _Totals:
    """Over the documents that both models scored."""

    def __init__(self, mean: Mean, quantiles: Quantiles, departures: Departures) -> None:
        self._mean, self._quantiles, self._departures = mean, quantiles, departures
        self._tally = self._reference_tally = Tally()
        self._agreed = 0

    def add(self, document: Compared, name: str) -> None:
        self._mean.add(document.kl)
        self._quantiles.add(document.kl)
        self._departures.add(document, name)
        self._tally += document.tally
        self._reference_tally += document.recorded.tally
        self._agreed += document.agreed

    def findings(self, candidate: Contender) -> Findings:
        spread = self._quantiles.at(SPREAD)
        figures = {
            "model": candidate.name,
            "bytes": candidate.bytes,
            "tokens": self._tally.tokens,
            "kl": kl_figures(self._mean, spread),
            **ratios(self._tally, self._reference_tally, self._agreed),
        }
        return Findings(figures, spread, self._departures.greatest)
