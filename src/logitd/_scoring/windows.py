"""Rolling-window perplexity: every token of a text is scored exactly once."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol, Self

import numpy as np
from pydantic import Field

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Measures
from logitd._engine.job import Scores, Sink
from logitd._interface.service import Json, Passage, Service
from logitd._interface.steps import Steps, result_of
from logitd._protocol.errors import RequestError, past_context
from logitd._protocol.replies import Reply, ReplyWarning

DEFAULT_WINDOW = 2048

# A text's windows go to the engine a part at a time, since it may have one for every token.
_PART_BYTES = 2 << 20
_WINDOW_OVERHEAD = 2048
_WORD = re.compile(r"\S+")


class Perplexity(Reply):
    """A ratio is None where it is undefined, or too large for a float."""

    tokens: int
    logprob: float = Field(description="The sum over the tokens.")
    perplexity: float | None
    word_perplexity: float | None
    bits_per_byte: float | None
    words: int = Field(description="Split on whitespace.")
    bytes: int = Field(description="Those that were scored, as UTF-8.")
    prefix_token: str | None = Field(None, description="What the first token is scored after.")
    prefix_token_id: int | None = None
    warnings: list[ReplyWarning] | None = None


class Windowed(Protocol):
    """What windows need to know of a model. The fields are those of `Service`."""

    @property
    def max_context(self) -> int | None: ...
    @property
    def full_context(self) -> int | None: ...
    @property
    def window_start(self) -> tuple[int, ...]: ...


class Windows(NamedTuple):
    """Each window holds `size` input tokens, and each after the first predicts `stride`."""

    size: int
    stride: int
    start: tuple[int, ...] = ()
    """The ids that open each window after the first, inside its size."""

    @classmethod
    def choose(cls, model: Windowed, window: int | None, stride: int | None) -> Self:
        """The default ignores the cache's size, which must not change a score."""
        held, start = model.max_context, model.window_start
        context, is_given = model.full_context or held, window is not None
        if window is None:
            window = min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
        if stride is None:
            stride = window
        for name, value in ("window", window), ("stride", stride):
            if not isinstance(value, int) or value < 1:
                raise RequestError(f"The {name} must be a whole number, at least 1.", name)
        if is_given and held is not None and window > held:
            raise past_context(f"The window is {window:,} tokens", "window", held, context)
        if window <= len(start):
            raise RequestError(
                f"Each window of this model starts with BOS, so it needs at least {len(start) + 1} "
                "tokens.",
                "window",
            )
        if stride > window:
            raise RequestError(
                f"A stride of {stride:,} would skip tokens: it is at most the window, {window:,}.",
                "stride",
            )
        return cls(window, min(stride, window - len(start)), start)

    def over(self, ids: Ids) -> Iterator[Passage]:
        """Passages that between them predict each of `ids[1:]` once, in order."""
        scored, last = 0, len(ids) - 1
        while scored < last:
            end = min(scored + self.stride if scored else self.size, last)
            tokens = np.concatenate([self.last(ids[:end], self.size), ids[end : end + 1]])
            yield Passage(tokens, len(tokens) - (end - scored))
            scored = end

    def last(self, ids: Ids, size: int) -> Ids:
        """The input of a window of at most `size` tokens that ends where `ids` do."""
        if len(ids) <= size:
            return ids
        return np.concatenate([np.array(self.start, np.int32), ids[len(self.start) - size :]])

    def score(
        self,
        service: Service,
        ids: Ids,
        k: int = 0,
        sink: Sink | None = None,
        measures: Measures | None = None,
    ) -> Steps[Scores]:
        """The scores of `ids[1:]`, with the k likeliest tokens at each."""
        passages = self.over(ids)
        parts = []
        while part := list(islice(passages, max(_PART_BYTES // self._window_bytes, 1))):
            scores = yield from result_of(service.score(part, k, sink, measures))
            parts.append(Scores.joined(scores))
            sink = sink and sink.after(len(parts[-1].logprobs))
        return Scores.joined(parts) if parts else Scores.of_nothing(k, measures)

    def memory(self, tokens: int) -> int:
        """About what the windows of a text take while it is scored."""
        later = max(tokens - self.size, 0) // self.stride
        return min(later * self._window_bytes, _PART_BYTES)

    @property
    def _window_bytes(self) -> int:
        return _WINDOW_OVERHEAD + 4 * self.size


@dataclass(frozen=True)
class Tally:
    """What the ratios are made of. Tallies add up, which pools their tokens."""

    tokens: int = 0
    logprob: float = 0.0
    words: int = 0
    bytes: int = 0

    @classmethod
    def of(cls, text: str, scored_bytes: int, logprobs: Floats) -> Self:
        words = sum(1 for _ in _WORD.finditer(text))
        return cls(len(logprobs), math.fsum(logprobs), words, scored_bytes)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.tokens + other.tokens,
            self.logprob + other.logprob,
            self.words + other.words,
            self.bytes + other.bytes,
        )

    def figures(self) -> Json:
        """The fields of `Perplexity`."""
        return {
            "tokens": self.tokens,
            "logprob": self.logprob,
            "perplexity": self._perplexity_over(self.tokens),
            "word_perplexity": self._perplexity_over(self.words),
            "bits_per_byte": -self.logprob / math.log(2) / self.bytes if self.bytes else None,
            "words": self.words,
            "bytes": self.bytes,
        }

    def _perplexity_over(self, count: int) -> float | None:
        try:
            return math.exp(-self.logprob / count)
        except (ZeroDivisionError, OverflowError):
            return None


def perplexity(
    service: Service,
    text: str,
    window: int | None = None,
    stride: int | None = None,
    prefix_token: str | int | None = None,
) -> Steps[Perplexity]:
    if not isinstance(text, str):
        raise RequestError(f"The text must be a string, not {type(text).__name__}.", "text")
    windows = Windows.choose(service, window, stride)
    identity = service.identity
    document = service.encode_document(text, prefix_token)
    scores = yield from windows.score(service, document.ids)
    if service.identity != identity:
        message = "The remote engine changed its model while this text was being scored."
        raise RequestError(message, code="remote_error", status=502)
    tally = Tally.of(text, document.scored_bytes, scores.logprobs)
    return Perplexity(**tally.figures(), **document.labels())
