"""Notices a harness that repeats a seeded request in the hope of new samples."""

import logging
from collections.abc import Sequence

import numpy as np

from logitd._arrays import Ids
from logitd._interface.service import Json

_REMEMBERED = 1 << 16


class RepeatWarning:
    """Warns once. It remembers hashes in a fixed table, where a newer one may replace an older."""

    def __init__(self) -> None:
        self._hashes = np.zeros(_REMEMBERED, np.int64)
        self._warned = False

    def note(self, body: Json, prompts: Sequence[Ids]) -> None:
        # A Python sampler may have state or chance of its own.
        if self._warned or "sampler" in body:
            return
        settings = repr([item for item in body.items() if item[0] not in ("prompt", "messages")])
        # Within one request, a repeated prompt gets samples of its own.
        for key in {hash((settings, prompt.tobytes())) for prompt in prompts}:
            if self._hashes[key % _REMEMBERED] == key:
                self._warned = True
                logging.getLogger("logitd").warning(
                    "A sampling request was repeated with the same seed, so it gets the same "
                    "choices. For different samples, as pass@k needs, raise n, vary the seed or "
                    "leave it out. This warning is shown once."
                )
                return
            self._hashes[key % _REMEMBERED] = key
