"""The probability that a word ends at each place in a text, which corrects a word's logprob."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Measures
from logitd._engine.job import Scores
from logitd._interface.service import Passage
from logitd._interface.texts import Document
from logitd._interface.vocabulary import Vocabulary
from logitd._scoring.shares import log_of_sum
from logitd._scoring.windows import Windows
from logitd._text.tokenizer.words import Spelling

_ENDING_CONTEXT = 128
_WIDE_SPACE = re.compile(r"[^\S\0-\x7f]")


class Pass(NamedTuple):
    """Passages that are scored alike."""

    passages: Iterator[Passage]
    k: int
    measures: Measures | None


def split_spaces(vocabulary: Vocabulary, text: Document) -> dict[int, str]:
    """Find the whitespace characters that take several tokens, by the number of their first."""
    assert text.offsets is not None
    found, ids = {}, text.tokens.counted
    for space in _WIDE_SPACE.finditer(text.text):
        number = int(np.searchsorted(text.offsets, space.start()))
        if number < len(text.offsets) and text.offsets[number] == space.start():
            spelling, whole = vocabulary.spellings[ids[number]], space[0].encode()
            if spelling not in (b"", whole) and whole.startswith(spelling):
                found[number] = space[0]
    return found


class _Stretch(NamedTuple):
    """A run of tokens that count, which is `ids[start:]`."""

    ids: Ids
    start: int
    windows: Windows
    spellings: list[Spelling]
    """Of the split whitespace in its text."""


class WordEnds:
    """Scores each run of tokens with one more row, for the place after its last."""

    def __init__(self, vocabulary: Vocabulary, windows: Windows, texts: Sequence[Document]) -> None:
        self._edges = edges = vocabulary.word_edges
        sizes = [text.tokens.size for text in texts]
        ids = np.concatenate([np.empty(0, np.int32), *(text.tokens.counted for text in texts)])
        # The model chooses to end a word only where the whitespace opens the next token.
        opens, closes = edges.opens_with_space[ids], edges.closes_with_space[ids]
        # The end of a turn is a word of its own.
        in_chat = np.array([text.tokens.is_chat for text in texts], np.bool_).repeat(sizes)
        ends_turn = in_chat & edges.ends_sequence[ids]
        opens, closes = opens | ends_turn, closes | ends_turn
        self._stretches: list[_Stretch] = []
        for text, base in zip(texts, accumulate([0, *sizes]), strict=False):
            spaces, own = split_spaces(vocabulary, text), windows.fitted(text.tokens)
            opens[[base + number for number in spaces]] = True
            spellings = [
                s for c in sorted(set(spaces.values())) for s in vocabulary.spellings_of(c)
            ]
            for start, end in text.tokens.spans:
                self._stretches.append(_Stretch(text.tokens.ids[:end], start, own, spellings))
        counts = np.array([len(each.ids) - each.start for each in self._stretches], np.int64)
        self._rows = np.arange(len(ids)) + np.arange(len(counts)).repeat(counts)
        self._firsts = np.cumsum(counts + 1) - counts - 1
        self._chosen = np.ones(len(ids) + len(counts), np.bool_)
        self._chosen[self._rows] = opens
        self._chosen[self._rows + 1] &= ~closes
        self._opens_text = np.array([each.start == 1 for each in self._stretches], np.bool_)
        before = np.array([each.ids[each.start - 1] for each in self._stretches], np.int32)
        self._chosen[self._firsts] &= self._opens_text | ~edges.closes_with_space[before]
        self._lasts = {s.rest: s.lasts for each in self._stretches for s in each.spellings}
        self._prefixes, self._prefix_of = np.unique(before[self._opens_text], return_inverse=True)
        is_plain = [text.pieces is not None and not text.pieces.is_spaced for text in texts]
        self._is_uncorrected = np.array(is_plain, np.bool_).repeat(sizes)

    def passes(self, k: int) -> list[Pass]:
        """The texts; a first word with no space, after each prefix; and split whitespace."""
        edges = self._edges.ends_word, self._edges.starts_text
        ending, starting = (Measures(sets=[np.flatnonzero(e).astype(np.int32)]) for e in edges)
        texts = (passage for each in self._stretches for passage in _with_ending(each))
        starts = (Passage(prefix.repeat(2), 1) for prefix in self._prefixes)
        ahead = (_ahead(*fork[1:]) for fork in self._forks())
        return [
            Pass(texts, k, ending),
            Pass(starts, 0, starting),
            Pass(ahead, 0, Measures(sets=list(self._lasts.values()))),
        ]

    def combined(self, texts: Scores, starts: Scores, ahead: Scores) -> tuple[Scores, Floats]:
        """From the scores of `passes`: those of the tokens alone, and their `edges`."""
        masses = np.where(self._chosen, texts.log_masses[:, 0], 0)
        firsts = self._firsts[self._opens_text]
        bare = ~self._chosen[firsts]
        masses[firsts[bare]] = starts.log_masses[self._prefix_of[bare], 0]
        for row, more in self._masses_ahead(ahead).items():
            # Split whitespace ends a word, and so is no start of a text's first word.
            signs = [1] + [1 if self._chosen[row] else -1] * len(more)
            masses[row] = log_of_sum([float(masses[row]), *more], signs)
        edges = np.stack([masses[self._rows], masses[self._rows + 1]], 1)
        edges[self._is_uncorrected] = 0
        return Scores(*(column[self._rows] for column in texts)), edges

    def _forks(self) -> Iterator[tuple[int, Windows, Ids, Spelling]]:
        """Each edge of a word in a text with split whitespace: its row, context and spellings."""
        for stretch, first in zip(self._stretches, self._firsts.tolist(), strict=True):
            row = first
            for tokens, start in _with_ending(stretch) if stretch.spellings else ():
                for place in range(start, len(tokens)):
                    if self._chosen[row] or (row == first and stretch.start == 1):
                        for spelling in stretch.spellings:
                            yield row, stretch.windows, tokens[:place], spelling
                    row += 1

    def _masses_ahead(self, ahead: Scores) -> dict[int, list[float]]:
        masses, columns, first = defaultdict(list), list(self._lasts), 0
        for row, _, _, spelling in self._forks():
            last = first + len(spelling.firsts)
            ending = float(ahead.log_masses[last, columns.index(spelling.rest)])
            masses[row].append(sum(ahead.logprobs[first:last].tolist(), ending))
            first = last + 1
        return masses


def _with_ending(stretch: _Stretch) -> Iterator[Passage]:
    """Its windows, and the place after its last token, where any id can stand."""
    ids, start, windows, _ = stretch
    if len(ids) <= windows.size:
        yield Passage(np.concatenate([ids, ids[:1]]), start)
        return
    # A whole window for this one place would cost as much as the text before it.
    size = min(max(windows.size - windows.stride + 1, _ENDING_CONTEXT), windows.size)
    yield from windows.over(ids, start)
    yield Passage(np.concatenate([windows.last(ids, size), ids[:1]]), size)


def _ahead(windows: Windows, context: Ids, spelling: Spelling) -> Passage:
    path = np.array(spelling.firsts, np.int32)
    size = max(windows.size, len(windows.start) + 1 + len(path))
    tokens = windows.last(np.concatenate([context, path]), size)
    return Passage(np.concatenate([tokens, path[:1]]), len(tokens) - len(path))
