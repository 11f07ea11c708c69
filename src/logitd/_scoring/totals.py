"""Perplexity and bits per byte, from the totals of some scored text."""

import math
import re
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from logitd._arrays import Floats
from logitd._interface.service import Json
from logitd._protocol.replies import Reply, ReplyWarning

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

    @classmethod
    def in_fields(cls, result: Json) -> Self:
        """Take the counts from a document's result. One that failed has none."""
        return (
            cls(*(result[name] for name in cls.__match_args__)) if "error" not in result else cls()
        )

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
