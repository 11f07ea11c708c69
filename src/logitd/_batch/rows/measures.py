"""What `score`, `perplexity` and `classify` compute for a chunk of texts."""

from dataclasses import dataclass

import numpy as np

from logitd._batch.rows.chunks import Measure, Measured
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._interface.texts import Text
from logitd._scoring.columns import DEFAULT_MIN_K, table
from logitd._scoring.labels.classifier import Classifier
from logitd._scoring.labels.items import Item
from logitd._scoring.scored import Unit
from logitd._scoring.texts import Scoring, check_scoring, score_texts


@dataclass
class ScoreMeasure(Measure):
    scoring: Scoring
    by: Unit | None
    """None gives one column, `totals`, with the fields of each text's `Perplexity`."""
    min_k: float = DEFAULT_MIN_K
    shown: int = 0
    """The characters of each text that its excerpt has."""

    def check(self, service: Service) -> Json:
        return check_scoring(service, self.scoring)._replace(warnings=[]).labels()

    def memory(self, characters: int) -> int:
        return super().memory(characters) + self.scoring.memory(characters)

    def run(self, service: Service, texts: list[Text]) -> Steps[Measured]:
        scoring = self.scoring._replace(offsets=self.scoring.offsets or self.shown > 0)
        scored = yield from score_texts(service, texts, scoring)
        if self.by is None:
            source, columns = np.arange(len(texts)), {"totals": np.array(scored.totals(), object)}
        else:
            source, columns = table(scored, self.by, self.min_k)
        excerpts = {n: scored.excerpt(n, self.shown) for n in range(len(texts)) if self.shown}
        return Measured(source, columns, scored.errors, scored.warnings, len(scored.ids), excerpts)


@dataclass
class LabelMeasure(Measure):
    classifier: Classifier

    # All of a chunk's texts start at once, so chunks end in turn, and an interruption loses little.
    chunk_rows = 16

    def check(self, service: Service) -> Json:
        self.classifier.check(service)
        return {}

    def run(self, service: Service, texts: list[Item]) -> Steps[Measured]:
        done = yield from self.classifier.run(service, texts)
        source = np.array(list(done.answers), np.int64)
        columns = self.classifier.columns([(texts[n], each) for n, each in done.answers.items()])
        return Measured(source, columns, done.errors, done.warnings, done.tokens)
