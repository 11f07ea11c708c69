"""Runs the reference once and keeps its head, then runs each candidate against that."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from logitd._backends.base import Head
from logitd._compare.departures import Departure, Departures
from logitd._compare.models import Entrant, Models
from logitd._compare.spool import Records, Rows
from logitd._compare.statistics import Mean, Quantiles, kl_figures
from logitd._compare.works import (
    Compared,
    Comparing,
    Failed,
    Recorded,
    Recording,
    Reference,
    ratios,
)
from logitd._protocol.errors import LoadError
from logitd._replay.documents import Document, Scoring
from logitd._replay.pipeline import IN_FLIGHT, LocalRunner, Runner, for_batches
from logitd._replay.work import Outcome, Work
from logitd._service.base import Json
from logitd._service.local import LocalService
from logitd._service.perplexity import Tally, Windows

SPREAD = (0.01, 0.25, 0.5, 0.75, 0.99, 1.0)

Drive = Callable[[Runner, Iterator[Work], Callable[[Outcome], None]], None]
"""Runs one model's works to the end, and hands their outcomes over in order."""


class Findings(NamedTuple):
    """What a candidate's run found."""

    figures: Json
    """The fields of `Candidate`."""
    spread: dict[float, float]
    """KL at the quantiles of `SPREAD`."""
    departures: list[Departure]


class Run:
    """Call `record`, and then `compare` for each candidate."""

    _reference: Reference
    _head: Head
    _in_flight: int
    _about: Json

    def __init__(self, models: Models) -> None:
        self.models = models
        self.findings: list[Findings] = []
        self._tally = Tally()
        self._spools = ExitStack()
        self._documents = self._spools.enter_context(closing(Records[Recorded | bytes]()))

    def record(
        self,
        documents: Callable[[Scoring], Iterator[Document]],
        window: int | None,
        stride: int | None,
        prefix_token: str | int | None,
        drive: Drive,
    ) -> None:
        with LocalService(for_batches(self.models.reference.options)) as service:
            windows = Windows.choose(service.max_context, window, stride)
            prefix = service.encode_document("", prefix_token).labels()
            prefix.pop("warnings", None)
            self._about = {"window": windows.size, "stride": windows.stride, **prefix}
            self._reference = Reference(windows, self._spools.enter_context(closing(Rows())))
            # The torch backend's rounding depends on the batch. With one document at a time, a
            # model meets the same batches again, and so agrees with itself exactly.
            is_serial = self.models.has_twin and service.backend_name == "torch"
            self._in_flight = 1 if is_serial else IN_FLIGHT
            scored = documents(Scoring(windows, prefix_token))
            works = (Recording(document, self._reference) for document in scored)
            drive(LocalRunner(service, self._in_flight), works, self._keep)
            self._head = service.close_but_for_head()

    def compare(self, candidate: Entrant, drive: Drive) -> None:
        gc.collect()  # The model before may be held by a cycle.
        window = self._reference.windows.size
        with (
            LocalService(for_batches(candidate.options)) as service,
            closing(Records[bytes]()) as spool,
        ):
            if service.max_context is not None and service.max_context < window:
                raise LoadError(
                    f"The window is {window:,} tokens, and the context of {candidate.name} holds "
                    f"{service.max_context:,}. Give a smaller window."
                )
            totals = _Totals(Mean(window), Quantiles(spool), Departures(self.models.vocabulary))
            drive(LocalRunner(service, self._in_flight), self._works(candidate.name), totals.add)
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
        vars(self).pop("_head", None)
        self._spools.close()

    def _keep(self, outcome: Outcome) -> None:
        self._documents.append(outcome.data if outcome.failed else outcome.detail)
        if not outcome.failed:
            self._tally += outcome.detail.tally

    def _works(self, model: str) -> Iterator[Work]:
        for document in self._documents:
            if isinstance(document, bytes):
                yield Failed(document, model)
            else:
                yield Comparing(document, self._reference, self._head, model)


class _Totals:
    """Over the documents that both models scored."""

    def __init__(self, mean: Mean, quantiles: Quantiles, departures: Departures) -> None:
        self._mean, self._quantiles, self._departures = mean, quantiles, departures
        self._tally = self._reference_tally = Tally()
        self._agreed = 0

    def add(self, outcome: Outcome) -> None:
        if outcome.failed:
            return
        document: Compared = outcome.detail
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
