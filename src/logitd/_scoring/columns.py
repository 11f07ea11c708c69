"""Scored texts as tables, with a row for each document, word, token or sequence.

A value depends on its own text alone: sums are exact, or run through the tokens in order.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Column, Doubles, Floats, Listed, Places
from logitd._scoring.scored import ScoredTexts, Unit
from logitd._text.tokenizer.words import WordSpans, split_words, text_bases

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
    "sequence": {"input_ids": np.int32, "scored": np.bool_, "logprobs": np.float32},
}
_ALTERNATIVES: dict[str, type] = {"top_ids": np.int32, "top_logprobs": np.float32}

PIECE_COLUMNS = ("tokens", "logprob", "corrected_logprob", "surprisal", "entropy")
"""Those of a word that a piece of a group gets."""

_Columns = dict[str, Any]


class ScoreTable(NamedTuple):
    source: Places
    """The number of each row's text."""
    columns: dict[str, NDArray[Any]]
    """As `Column.array` makes them."""


def column_types(by: Unit, top_k: int) -> dict[str, Column]:
    is_listed = by == "sequence"
    types = _TYPES[by] | (_ALTERNATIVES if by in ("token", "sequence") and top_k else {})
    return {
        name: Column(np.dtype(kind), is_listed + (name in _ALTERNATIVES))
        for name, kind in types.items()
    }


def table(scored: ScoredTexts, by: Unit, min_k: float = DEFAULT_MIN_K) -> ScoreTable:
    """`min_k` is the share of a document's tokens that its two Min-K% columns average."""
    if by in ("document", "sequence"):
        source = np.arange(len(scored))
        columns = _documents(scored, min_k) if by == "document" else _sequences(scored)
    else:
        source, columns = _words(scored) if by == "word" else _tokens(scored)
        columns["position"] = _positions(source)
    types = column_types(by, scored.top_ids.shape[1])
    return ScoreTable(source, {name: kind.array(columns[name]) for name, kind in types.items()})


def _sequences(scored: ScoredTexts) -> _Columns:
    masks = [document.tokens.mask for document in scored.documents]
    spread = list(zip(scored.rows(), masks, strict=True))
    return {
        "input_ids": [Listed(document.tokens.ids) for document in scored.documents],
        "scored": list(map(Listed, masks)),
        **{
            name: [Listed(getattr(scored, name)[rows], mask) for rows, mask in spread]
            for name in ("logprobs", *_ALTERNATIVES)
        },
    }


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
    words = _pieces(scored) or split_words(scored.texts)
    bases, source = text_bases(scored.texts), scored.sources()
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


def _pieces(scored: ScoredTexts) -> WordSpans | None:
    """The pieces of texts that were given as such, which stand for their words."""
    found = [
        (document.text[start:end], number, start, end)
        for number, document in enumerate(scored.documents)
        for start, end in (document.pieces.spans if document.pieces else ())
    ]
    if not found:
        return None
    words, *places = zip(*found, strict=True)
    return WordSpans(list(words), *(np.array(each, np.int64) for each in places))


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
