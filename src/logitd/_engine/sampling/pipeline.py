"""The stages between raw logprobs and a draw.

NumPy does only exactly rounded arithmetic here. Its exp and log change with the instruction set,
so those are native.
"""

from collections.abc import Iterable

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._engine.sampling.settings import Adjustments, Shaping

_LARGEST = float(np.finfo(np.float32).max)
# From this many tokens on, sorting the row once is quicker than a pass for each.
_TOKENS_WORTH_SORTING = 500


class Adjuster:
    """Applies logit_bias, then the penalties."""

    def __init__(self, adjustments: Adjustments) -> None:
        self._settings = adjustments
        self._biased = np.fromiter(adjustments.logit_bias, np.int32)
        self._bias = np.fromiter(adjustments.logit_bias.values(), np.float32)

    def apply(self, row: Floats, log_sum_exp: float, path: Ids, prompt_length: int) -> None:
        """Edits a row of logprobs in place. `path` is the prompt and the output so far."""
        settings = self._settings
        row[self._biased] += self._bias
        if settings.repetition_penalty != 1:
            # This penalty turns on the sign of the logit, not of the logprob.
            logits = row[path].astype(np.float64) + log_sum_exp
            penalty = settings.repetition_penalty
            with np.errstate(over="ignore"):
                logits = np.where(logits < 0, logits * penalty, logits / penalty)
            row[path] = np.clip(logits - log_sum_exp, -_LARGEST, _LARGEST)
        if settings.presence_penalty or settings.frequency_penalty:
            tokens, counts = np.unique(path[prompt_length:], return_counts=True)
            row[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts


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
