"""The stages between raw logprobs and a draw.

NumPy does only exactly rounded arithmetic here. Its exp and log change with the instruction set,
so those are native.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids

_LARGEST = float(np.finfo(np.float32).max)
# From this many tokens on, sorting the row once is quicker than a pass for each.
_TOKENS_WORTH_SORTING = 500


@dataclass(frozen=True)
class Adjustments:
    """The bias and the penalties, which apply before any constraint."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def active(self) -> bool:
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(self.logit_bias or penalises)

    @cached_property
    def _bias(self) -> tuple[Ids, Floats]:
        bias = self.logit_bias
        return np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)

    def apply(self, row: Floats, log_sum_exp: float, path: Ids, prompt_length: int) -> None:
        """Edits a row of logprobs in place. `path` is the prompt and the output so far."""
        biased, bias = self._bias
        row[biased] += bias
        if self.repetition_penalty != 1:
            # This penalty turns on the sign of the logit, not of the logprob.
            logits = row[path].astype(np.float64) + log_sum_exp
            penalty = self.repetition_penalty
            with np.errstate(over="ignore"):
                logits = np.where(logits < 0, logits * penalty, logits / penalty)
            row[path] = np.clip(logits - log_sum_exp, -_LARGEST, _LARGEST)
        if self.presence_penalty or self.frequency_penalty:
            tokens, counts = np.unique(path[prompt_length:], return_counts=True)
            row[tokens] -= self.presence_penalty + self.frequency_penalty * counts


@dataclass(frozen=True)
class Shaping:
    """The temperature and the truncation, which apply last, before the draw."""

    temperature: float = 1.0
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_first: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0


def shape(row: Floats, shaping: Shaping) -> _native.Distribution:
    """Applies top_k, top_p, min_p and temperature."""
    return _native.Distribution(*_arguments(row, shaping))


def shape_all(
    rows: Iterable[tuple[Floats, Shaping]], pool: _native.Pool
) -> list[_native.Distribution]:
    return _native.distributions([_arguments(*each) for each in rows], pool)


def _arguments(row: Floats, shaping: Shaping) -> tuple[Floats, float, int, float, float, bool]:
    top_k = min(shaping.top_k, len(row))
    return row, shaping.temperature, top_k, shaping.top_p, shaping.min_p, shaping.temperature_first


def log_total(row: Floats) -> float:
    """Returns a row's log-sum-exp."""
    return shape(row, Shaping()).log_total


def ranks(row: Floats, tokens: list[int]) -> list[int]:
    """Ranks tokens in a row, from 1 for the likeliest. Ties go to the lower id."""
    if len(tokens) < _TOKENS_WORTH_SORTING:
        return [_native.rank(row, token) for token in tokens]
    places = np.empty(len(row), np.int32)
    places[np.argsort(-row, kind="stable")] = np.arange(1, len(row) + 1)
    found: list[int] = places[tokens].tolist()
    return found


def prompt_key(seed: int, prompt: Ids, repeat: int = 0) -> int:
    """Makes the key of a prompt's draws, which depend only on it, a stream and a step.

    Its 64 bits make seeds, prompts, and one prompt's repeats within a request independent.
    """
    label = f"{seed}/{repeat}:" if repeat else f"{seed}:"
    message = label.encode() + prompt.astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
