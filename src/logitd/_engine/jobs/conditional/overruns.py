"""Finds the tokens that run past the end of a grammar, such as ` with` after ` [a-z]+[ .,]`.

A mask forbids them, though the model that writes one has written a valid output on the way.
"""

import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Floats
from logitd._engine.jobs.constraint import Constraint
from logitd._text.scripts import is_unspaced
from logitd._text.tokenizer.tokenizer import Tokenizer

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Cut(NamedTuple):
    """All the tokens that start with `kept`, and may be cut there."""

    kept: bytes
    spelling: tuple[int, ...]
    """Tokens that spell `kept`, the longest first."""
    tokens: NDArray[np.intp]
    before_letters: NDArray[np.bool_] | None
    """If `kept` only ends a character that an earlier token began: which go on with a letter."""


class OverrunFinder:
    """Finds overruns for one grammar, in any of its states. `size` is that of a row."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, grammar: Constraint, ends: Sequence[int]
    ) -> None:
        self._table = _table(tokenizer, min(size, tokenizer.size))
        # A token that the grammar names stands for itself, and not for its text.
        self._named = np.zeros(size, bool)
        for ids in grammar.named_ids:
            self._named[ids.start : ids.stop] = True
        self._spared = np.zeros(size, np.float32)
        self._spared[self._named] = -np.inf
        self._spared[[token for token in ends if token < size]] = -np.inf

    def spare(self, grammar: Constraint, mask: Floats, before: bytes) -> list[Cut]:
        """Finds the cuts after which the grammar allows nothing more, and unmasks their tokens.

        `mask` is 0 where the grammar allows a token. `before` holds the text's last three bytes.
        """
        cuts = []
        for cut in self._table.candidates(mask == 0):
            is_named = grammar.named_ids and any(self._named[token] for token in cut.spelling)
            if is_named or not grammar.exhausted_by(cut.spelling):
                continue
            if cut.before_letters is None or not _is_in_word(_characters(before + cut.kept)[-1]):
                cuts.append(cut)
            elif len(tokens := cut.tokens[~cut.before_letters]):
                cuts.append(cut._replace(tokens=tokens))
        if cuts:
            tokens = np.concatenate([cut.tokens for cut in cuts])
            mask[tokens] = self._spared[tokens]
        return cuts


class _CutTable:
    """Every place at which a vocabulary's tokens may be cut."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        table, special = tokenizer.token_bytes, tokenizer.special_ids.union(tokenizer.eos_ids)
        order = sorted((t for t in range(size) if t not in special), key=table.__getitem__)
        families: dict[bytes, dict[int, bool]] = defaultdict(dict)
        for token in order:
            for kept, may_split_word in _places(table[token]):
                families[kept][token] = may_split_word
        self._cuts = []
        for kept, family in families.items():
            # No grammar's text holds \xff, and llguidance takes its tokens for empty ones.
            spelling = None if b"\xff" in kept else spelled(tokenizer, kept)
            if spelling and max(spelling) < size:
                before_letters = np.array([*family.values()]) if any(family.values()) else None
                self._cuts.append(Cut(kept, spelling, np.array([*family], np.intp), before_letters))
        self._order = np.array(order, np.intp)
        self._firsts = np.array([cut.spelling[0] for cut in self._cuts], np.intp)
        texts = [table[token] for token in order]
        spans = [
            (bisect_right(texts, cut.kept), bisect_left(texts, cut.kept + b"\xff"))
            for cut in self._cuts
        ]
        self._longer = np.array(spans, np.intp).reshape(-1, 2)
        """Where, in `_order`, the tokens lie that go on from each cut."""

    def candidates(self, allowed: NDArray[np.bool_]) -> list[Cut]:
        """Lists the cuts whose start a mask allows, with nothing past them."""
        begun = np.flatnonzero(allowed[self._firsts])
        counts = np.searchsorted(np.flatnonzero(allowed[self._order]), self._longer[begun])
        return [self._cuts[at] for at in begun[counts[:, 0] == counts[:, 1]].tolist()]


_table = lru_cache(maxsize=2)(_CutTable)


def spelled(tokenizer: Tokenizer, data: bytes) -> tuple[int, ...] | None:
    """Spells bytes in ordinary tokens, each as long as can be. None if that fails."""
    known, tokens = _tokens_by_spelling(tokenizer), []
    while data:
        size = next((size for size in range(len(data), 0, -1) if data[:size] in known), 0)
        if not size:
            return None
        tokens.append(known[data[:size]])
        data = data[size:]
    return tuple(tokens)


@lru_cache(maxsize=2)
def _tokens_by_spelling(tokenizer: Tokenizer) -> dict[bytes, int]:
    special = tokenizer.special_ids.union(tokenizer.eos_ids)
    return {data: token for token, data in enumerate(tokenizer.token_bytes) if token not in special}


def _places(data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each first part that a token may be cut after, and whether that may yet split a word."""
    text = _characters(data)
    in_word = list(map(_is_in_word, text))
    for at in range(1, len(text)):
        splits = in_word[at - 1] and in_word[at]
        if splits and data[0] not in _CONTINUATION_BYTES:
            continue
        kept = text[:at].encode(errors="surrogateescape")
        is_tail = not kept.strip(_CONTINUATION_BYTES)
        if data[len(kept)] not in _CONTINUATION_BYTES and (is_tail or not splits):
            yield kept, splits


def _characters(data: bytes) -> str:
    """A byte of a character that is not whole becomes a surrogate."""
    return data.decode(errors="surrogateescape")


@lru_cache(maxsize=1 << 14)
def _is_in_word(character: str) -> bool:
    """Whether it is a letter, a mark or a digit of a script with spaces.

    Part of a character counts as one, since tokenizers join it only to letters.
    """
    kind = unicodedata.category(character)
    return kind == "Cs" or (kind[0] in "LMN" and not is_unspaced(character))
