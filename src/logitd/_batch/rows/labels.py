"""The measure of `logitd classify`."""

import numpy as np

from logitd._batch.rows.chunks import Measure, Measured
from logitd._interface.service import Service
from logitd._interface.steps import Steps
from logitd._scoring.classifier import Classifier, column_types


class Labels(Measure):
    # All of a chunk's texts start at once, so chunks end in turn, and an interruption loses little.
    chunk_rows = 16

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.columns = column_types(classifier.labels, classifier.checks)

    def check(self, service: Service) -> None:
        self.classifier.check(service)

    def run(self, service: Service, texts: list[str]) -> Steps[Measured]:
        done = yield from self.classifier.run(service, texts)
        source = np.arange(len(texts))
        return Measured(source, done.columns(), done.errors, done.warnings, sum(done.tokens))
