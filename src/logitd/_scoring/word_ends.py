"""The probability that a word ends at each place in a text, which corrects a word's logprob."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Measures
from logitd._engine.job import Scores
from logitd._interface.service import Document, Passage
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
    found = {}
    for space in _WIDE_SPACE.finditer(text.text):
        number = int(np.searchsorted(text.offsets, space.start()))
        if number < len(text.offsets) and text.offsets[number] == space.start():
            spelling, whole = vocabulary.spellings[text.ids[number + 1]], space[0].encode()
            if spelling not in (b"", whole) and whole.startswith(spelling):
                found[number] = space[0]
    return found


class WordEnds:
    """Scores texts with one more row each, for the place after the last token."""

    def __init__(self, vocabulary: Vocabulary, windows: Windows, texts: Sequence[Document]) -> None:
        self._edges, self._windows, self._texts = vocabulary.word_edges, windows, texts
        counts = np.array([len(text.ids) - 1 for text in texts], np.int64)
        ids = np.concatenate([np.empty(0, np.int32), *(text.ids[1:] for text in texts)])
        self._rows = np.arange(len(ids)) + np.arange(len(counts)).repeat(counts)
        self._firsts = np.cumsum(counts + 1) - counts - 1
        # The model chooses to end a word only where the whitespace opens the next token.
        self._chosen = np.ones(len(ids) + len(counts), np.bool_)
        self._chosen[self._rows] = self._edges.opens_with_space[ids]
        self._spellings: dict[int, list[Spelling]] = {}
        for number, text in enumerate(texts):
            if spaces := split_spaces(vocabulary, text):
                self._chosen[self._firsts[number] + list(spaces)] = True
                distinct = sorted(set(spaces.values()))
                self._spellings[number] = [s for c in distinct for s in vocabulary.spellings_of(c)]
        self._chosen[self._rows + 1] &= ~self._edges.closes_with_space[ids]
        self._lasts = {s.rest: s.lasts for some in self._spellings.values() for s in some}
        prefixes = np.array([text.ids[0] for text in texts], np.int32)
        self._prefixes, self._prefix_of = np.unique(prefixes, return_inverse=True)

    def passes(self, k: int) -> list[Pass]:
        """The texts; a first word with no space, after each prefix; and split whitespace."""
        edges = self._edges.ends_word, self._edges.starts_text
        ending, starting = (Measures(sets=[np.flatnonzero(e).astype(np.int32)]) for e in edges)
        texts = (passage for text in self._texts for passage in self._with_ending(text.ids))
        starts = (Passage(prefix.repeat(2), 1) for prefix in self._prefixes)
        ahead = (self._ahead(context, spelling) for _, context, spelling in self._forks())
        return [
            Pass(texts, k, ending),
            Pass(starts, 0, starting),
            Pass(ahead, 0, Measures(sets=list(self._lasts.values()))),
        ]

    def combined(self, texts: Scores, starts: Scores, ahead: Scores) -> tuple[Scores, Floats]:
        """From the scores of `passes`: those of the tokens alone, and their `edges`."""
        masses = np.where(self._chosen, texts.log_masses[:, 0], 0)
        bare = ~self._chosen[self._firsts]
        masses[self._firsts[bare]] = starts.log_masses[self._prefix_of[bare], 0]
        for row, more in self._masses_ahead(ahead).items():
            # Split whitespace ends a word, and so is no start of a text's first word.
            signs = [1] + [1 if self._chosen[row] else -1] * len(more)
            masses[row] = log_of_sum([float(masses[row]), *more], signs)
        edges = np.stack([masses[self._rows], masses[self._rows + 1]], 1)
        return Scores(*(column[self._rows] for column in texts)), edges

    def _with_ending(self, ids: Ids) -> Iterator[Passage]:
        """The text's windows, and the place after its last token, where any id can stand."""
        windows = self._windows
        if len(ids) <= windows.size:
            yield Passage(np.concatenate([ids, ids[:1]]), 1)
            return
        # A whole window for this one place would cost as much as the text before it.
        size = min(max(windows.size - windows.stride + 1, _ENDING_CONTEXT), windows.size)
        yield from windows.over(ids)
        yield Passage(np.concatenate([windows.last(ids, size), ids[:1]]), size)

    def _forks(self) -> Iterator[tuple[int, Ids, Spelling]]:
        """Each edge of a word in a text with split whitespace: its row, context and spellings."""
        for number, spellings in self._spellings.items():
            row = first = int(self._firsts[number])
            for tokens, start in self._with_ending(self._texts[number].ids):
                for place in range(start, len(tokens)):
                    if self._chosen[row] or row == first:
                        yield from ((row, tokens[:place], spelling) for spelling in spellings)
                    row += 1

    def _ahead(self, context: Ids, spelling: Spelling) -> Passage:
        windows, path = self._windows, np.array(spelling.firsts, np.int32)
        size = max(windows.size, len(windows.start) + 1 + len(path))
        tokens = windows.last(np.concatenate([context, path]), size)
        return Passage(np.concatenate([tokens, path[:1]]), len(tokens) - len(path))

    def _masses_ahead(self, ahead: Scores) -> dict[int, list[float]]:
        masses, columns, first = defaultdict(list), list(self._lasts), 0
        for row, _, spelling in self._forks():
            last = first + len(spelling.firsts)
            ending = float(ahead.log_masses[last, columns.index(spelling.rest)])
            masses[row].append(sum(ahead.logprobs[first:last].tolist(), ending))
            first = last + 1
        return masses
