"""Scored texts as tables, with a row for each document, word or token.

A value depends on its own text alone: sums are exact, or run through the tokens in order.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Doubles, Floats, Places
from logitd._scoring.scored import ScoredTexts, Unit
from logitd._text.tokenizer.words import split_words, text_bases

DEFAULT_MIN_K = 0.2

TOTAL_TYPES: dict[str, type] = {
    "tokens": np.int64,
    "logprob": np.float64,
    "perplexity": np.float64,
    "word_perplexity": np.float64,
    "bits_per_byte": np.float64,
    "words": np.int64,
    "bytes": np.int64,
    "prefix_token": object,
    "prefix_token_id": np.int32,
}
"""The columns of a document that need no measures."""

_TYPES: dict[Unit, dict[str, type]] = {
    "document": {
        **TOTAL_TYPES,
        "mean_entropy": np.float64,
        "min_k": np.float64,
        "min_k_plus_plus": np.float64,
    },
    "word": {
        "position": np.int64,
        "word": object,
        "start": np.int64,
        "end": np.int64,
        "tokens": np.int64,
        "logprob": np.float64,
        "corrected_logprob": np.float64,
        "surprisal": np.float64,
        "entropy": np.float32,
    },
    "token": {
        "position": np.int64,
        "token": object,
        "token_id": np.int32,
        "start": np.int64,
        "logprob": np.float32,
        "rank": np.int32,
        "entropy": np.float32,
        "variance": np.float32,
    },
}
_ALTERNATIVES: dict[str, type] = {"top_ids": np.int32, "top_logprobs": np.float32}

_Columns = dict[str, Any]


class ScoreTable(NamedTuple):
    source: Places
    """The number of each row's text."""
    columns: dict[str, NDArray[Any]]
    """Strings are objects, a missing value is NaN, and alternatives have a second axis."""


def column_types(by: Unit, top_k: int) -> dict[str, np.dtype[Any]]:
    types = _TYPES[by] | (_ALTERNATIVES if by == "token" and top_k else {})
    return {name: np.dtype(kind) for name, kind in types.items()}


def table(scored: ScoredTexts, by: Unit, min_k: float = DEFAULT_MIN_K) -> ScoreTable:
    """`min_k` is the share of a document's tokens that its two Min-K% columns average."""
    if by == "document":
        source, columns = np.arange(len(scored)), _documents(scored, min_k)
    else:
        source, columns = _words(scored) if by == "word" else _tokens(scored)
        columns["position"] = _positions(source)
    types = column_types(by, scored.top_ids.shape[1])
    return ScoreTable(source, {name: np.asarray(columns[name], types[name]) for name in types})


def _positions(source: Places) -> Places:
    return np.arange(len(source)) - np.searchsorted(source, source)


def _documents(scored: ScoredTexts, share: float) -> _Columns:
    assert scored.entropy is not None
    totals = scored.totals()
    return {name: [each[name] for each in totals] for name in TOTAL_TYPES} | {
        "mean_entropy": _means(scored.sources(), scored.entropy, len(scored)),
        "min_k": _mean_of_lowest(scored, scored.logprobs, share),
        "min_k_plus_plus": _mean_of_lowest(scored, _standardised(scored), share),
    }


def _means(groups: Places, values: Floats | Doubles, count: int) -> Doubles:
    with np.errstate(invalid="ignore"):
        return np.bincount(groups, values, count) / np.bincount(groups, minlength=count)


def _mean_of_lowest(scored: ScoredTexts, values: Floats | Doubles, share: float) -> Doubles:
    source = scored.sources()
    # Rounded first, since 0.29 * 100 is just under 29.
    counts = np.maximum(np.floor(np.round(share * np.diff(scored.bounds), 6)), 1)
    lowest = np.lexsort((values, source))[_positions(source) < counts[source]]
    return _means(source[lowest], values[lowest], len(scored))


def _standardised(scored: ScoredTexts) -> Doubles:
    assert scored.entropy is not None
    assert scored.variance is not None
    excess = scored.logprobs.astype(np.float64) + scored.entropy
    with np.errstate(divide="ignore", invalid="ignore"):
        scores: Doubles = excess / np.sqrt(scored.variance, dtype=np.float64)
    # Where every possible token is as likely as the next, each is exactly as expected.
    scores[(scored.variance == 0) & np.isclose(scored.logprobs, -scored.entropy)] = 0
    return scores


def _words(scored: ScoredTexts) -> tuple[Places, _Columns]:
    """A token belongs to the word that it starts in, or else to the next, if there is one."""
    assert scored.offsets is not None
    assert scored.edges is not None
    assert scored.entropy is not None
    words, bases, source = split_words(scored.texts), text_bases(scored.texts), scored.sources()
    owners = np.searchsorted(
        bases[words.source] + words.ends, bases[source] + scored.offsets, "right"
    )
    rows = np.flatnonzero(np.append(words.source, -1)[owners] == source)
    counts = np.bincount(owners[rows], minlength=len(words.words))
    has_tokens = counts > 0
    ends = np.cumsum(counts)[has_tokens]
    first, last = rows[ends - counts[has_tokens]], rows[ends - 1]

    logprob, corrected, entropy = np.full((3, len(counts)), np.nan)
    logprob[has_tokens] = np.bincount(owners[rows], scored.logprobs[rows], len(counts))[has_tokens]
    corrected[has_tokens] = logprob[has_tokens] + scored.edges[last, 1] - scored.edges[first, 0]
    entropy[has_tokens] = scored.entropy[first]
    return words.source, {
        "word": words.words,
        "start": words.starts,
        "end": words.ends,
        "tokens": counts,
        "logprob": logprob,
        "corrected_logprob": corrected,
        "surprisal": -corrected / math.log(2),
        "entropy": entropy,
    }


def _tokens(scored: ScoredTexts) -> tuple[Places, _Columns]:
    assert scored.offsets is not None
    return scored.sources(), {
        "token": scored.token_names(),
        "token_id": scored.ids,
        "start": scored.offsets,
        "logprob": scored.logprobs,
        "rank": scored.rank,
        "entropy": scored.entropy,
        "variance": scored.variance,
        "top_ids": scored.top_ids,
        "top_logprobs": scored.top_logprobs,
    }
