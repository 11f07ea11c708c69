"""Guesses a generation's next tokens with a smaller model, which has an engine of its own."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Backend
from logitd._engine.cache import token_bytes
from logitd._engine.job import Distributions, Job, NextQuery, Query
from logitd._engine.loop import Engine
from logitd._engine.namespace import Namespace

# The main model waits this long. A draft that still has a long prompt to read goes on beside it.
_PATIENCE_SECONDS = 0.25
# One more guess is worth its step while the draft gives all so far these odds of holding.
_LEAST_LOGPROB = math.log(0.25)

Draw = Callable[[Floats, int], tuple[int, float]]
"""Given a row of logprobs and the number of a guess, gives a token and its logprob."""


class Guesses(NamedTuple):
    tokens: list[int]
    unfinished: Future[None] | None = None
    """Set if the draft is still reading the path. Until it is done, asking again gains nothing."""


class DraftModel:
    def __init__(self, backend: Backend, adapter: int, tokens: int, vocab_size: int) -> None:
        """Its cache holds about so many `tokens`. It guesses only ids below `vocab_size`."""
        memory = tokens * token_bytes(backend)
        memory += max(memory, 4 * backend.state_bytes) if backend.state_bytes else 0
        context = min(tokens, backend.max_context)
        self._engine = Engine(backend, cache_memory=memory, max_context=context, draft=False)
        self._adapter, self._vocab_size = adapter, min(vocab_size, backend.vocab_size)

    def guess(self, path: Ids, namespace: Namespace, most: int, draw: Draw | None) -> Guesses:
        """Continues a path, with the likeliest tokens unless there is a `draw`."""
        most = min(most, self._engine.max_context + 1 - len(path))
        if most <= 0 or path.max() >= self._vocab_size:
            return Guesses([])
        # The same key, so that the draft's cache tells no more of other salts than the main one.
        job = _DraftJob(path, Namespace(self._adapter, namespace.key), most, draw, self._vocab_size)
        future = self._engine.submit(job)
        # A draft that fails has only guessed less.
        if wait([future], _PATIENCE_SECONDS).done or job.tokens:
            future.cancel()
            return Guesses(job.tokens.copy())
        job.most = 1
        return Guesses([], future)

    def close(self) -> None:
        self._engine.close()


class _DraftJob(Job):
    done = False

    def __init__(
        self, path: Ids, namespace: Namespace, most: int, draw: Draw | None, vocab_size: int
    ) -> None:
        self.tokens: list[int] = []
        self._path, self._namespace, self.most = path, namespace, most
        self._draw, self._vocab_size = draw, vocab_size
        self._logprob = 0.0
        self._query: NextQuery | None = None

    def queries(self, spare_tokens: int) -> Iterator[Query]:
        self._query = self._query or NextQuery(
            tokens=np.concatenate([self._path, np.array(self.tokens, np.int32)]),
            k=1,
            dense=self._draw is not None,
            namespace=self._namespace,
            answer=self._advance,
        )
        yield self._query

    def close(self) -> None:
        self._query = None

    def _advance(self, found: Distributions) -> None:
        self._query = None
        if self._draw is None or found.logprobs is None:
            token, logprob = int(found.top_ids[0, 0]), float(found.top_logprobs[0, 0])
        else:
            token, logprob = self._draw(found.logprobs[0, : self._vocab_size], len(self.tokens))
        self._logprob += logprob
        if is_known := token < self._vocab_size:
            self.tokens.append(token)
        self.done = not is_known or len(self.tokens) >= self.most or self._logprob < _LEAST_LOGPROB
