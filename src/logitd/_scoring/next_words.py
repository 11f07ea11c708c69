"""The likeliest whole words after a context, each summed over the ways to tokenise it.

Two best-first walks of token paths do it. The first finds the words, by the paths that are heavy
beside the last word of the list. The second follows only those words, down to far lighter paths.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import count as counting
from typing import NamedTuple

import numpy as np

from logitd._arrays import Doubles, Floats, Ids
from logitd._engine.job import WholeRowSink
from logitd._interface.service import Json, Passage, Service
from logitd._interface.steps import Steps
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown
from logitd._scoring.cells import as_text
from logitd._scoring.texts import score_passages
from logitd._text.scripts import ends_open, space_between
from logitd._text.tokenizer.words import word_start

_MOST_WORDS = 1000
# Each is a share of the probability of the list's last word.
_FOUND, _SUMMED, _FOLLOWED = 1 / 4, 1 / 2, 1e-4
_PATHS_AT_ONCE = 16


class NextWord(NamedTuple):
    word: str
    probability: float


class _Path(NamedTuple):
    mass: float
    tokens: tuple[int, ...]
    text: bytes


def next_words(
    service: Service, context: object, count: int, prefix_token: str | int | None
) -> Steps[tuple[list[NextWord], list[Json]]]:
    """Returns the context's warnings too. The context is a cell, as for scoring."""
    if type(count) is not int or not 1 <= count <= _MOST_WORDS:
        raise RequestError(f"`n` should be from 1 to {_MOST_WORDS:,}, not {shown(count)}.", "n")
    spellings = service.vocabulary.spellings
    # A word brings its own space.
    given = context.rstrip(" ") if isinstance(context, str) else context
    (document,) = service.encode([as_text([], "context", given)], prefix_token)
    if isinstance(document, RequestError):
        raise document
    ids = document.tokens.ids
    end = b"".join(spellings[token] for token in ids[1:][-8:]).decode(errors="ignore")
    is_open = document.tokens.is_chat or ends_open(end) or not space_between(end, "a")
    needs_space = given != context or not is_open

    finding = _Walk(service, ids, needs_space)
    while (yield from finding.advance(_FOUND * finding.least(count))):
        pass
    least = finding.least(count)
    words = {word for word, mass in finding.masses().items() if mass >= _SUMMED * least}
    summing = _Walk(service, ids, needs_space, {w[:n] for w in words for n in range(len(w) + 1)})
    while (yield from summing.advance(_FOLLOWED * least)):
        pass
    # Rounding hides the last bit of `np.exp`, which depends on the machine.
    sums = summing.masses()
    found = [NextWord(word.decode(), float(np.float32(sums[word]))) for word in words]
    return sorted(found, key=lambda each: (-each[1], each[0]))[:count], document.warnings


class _Walk:
    """With `needs_space`, what follows the context without one goes on with its last word.

    With `stems`, only the paths that spell one of them are followed.
    """

    def __init__(
        self, service: Service, context: Ids, needs_space: bool, stems: set[bytes] | None = None
    ) -> None:
        self._service, self._context, self._stems = service, context, stems
        self._parts = parts = service.vocabulary.word_parts
        self._first = np.union1d(parts.after_space, parts.in_word[: 0 if needs_space else None])
        self._ended: dict[bytes, list[float]] = defaultdict(list)
        self._open: list[tuple[float, int, _Path, Iterator[_Path]]] = []
        """Of each path's children, the heaviest that is left, and the rest."""
        self._numbers, self._visited = counting(), 0
        self._offer(iter([_Path(1.0, (), b"")]))

    def masses(self) -> dict[bytes, float]:
        return {word: math.fsum(terms) for word, terms in self._ended.items()}

    def least(self, count: int) -> float:
        """What the last of so many words is known to have."""
        heaviest = heapq.nlargest(count, self.masses().values())
        return heaviest[-1] if len(heaviest) == count else 0.0

    def advance(self, floor: float) -> Steps[bool]:
        """Follow the heaviest paths by a token. False if none is above the floor."""
        paths: list[_Path] = []
        while self._open and -self._open[0][0] > floor and len(paths) < _PATHS_AT_ONCE:
            *_, path, siblings = heapq.heappop(self._open)
            self._offer(siblings)
            word, has_ended = word_start(path.text.removeprefix(b" "))
            if not has_ended:
                paths.append(path)
            elif word:
                self._ended[word].append(path.mass)
        for path, row in zip(paths, (yield from self._rows(paths)), strict=True):
            self._extend(path, path.mass * np.exp(row, dtype=np.float64), floor)
        return bool(paths)

    def _rows(self, paths: list[_Path]) -> Steps[Floats]:
        service = self._service
        self._visited += len(paths)
        if self._visited > (most := service.options.limits.max_nodes):
            message = f"The words are not settled after {most:,} paths."
            raise RequestError(f"{message} Ask for fewer, or raise `max_nodes`.", "n")
        rows = np.empty((len(paths), service.vocabulary.size), np.float32)

        def write(first: int, some: Floats) -> None:
            rows[first : first + len(some)] = some

        # A passage ends with a token to score, and any will do.
        tokens = (np.append(self._context, np.array([*p.tokens, 0], np.int32)) for p in paths)
        passages = (Passage(each, len(each) - 1) for each in tokens)
        yield from score_passages(service, passages, 0, sink=WholeRowSink(write=write))
        return rows

    def _extend(self, path: _Path, masses: Doubles, floor: float) -> None:
        word, parts = _word_so_far(path.text), self._parts
        if word != path.text.removeprefix(b" "):
            tokens = parts.in_character
        else:
            tokens = parts.in_word if path.text else self._first
            if word:
                self._ended[word].append(math.fsum(masses[parts.ends_word].tolist()))
        tokens = tokens[masses[tokens] > floor]
        tokens = tokens[np.argsort(-masses[tokens], kind="stable")]
        self._offer(self._children(path, tokens.astype(np.int32), masses[tokens]))

    def _children(self, path: _Path, tokens: Ids, masses: Doubles) -> Iterator[_Path]:
        spellings = self._service.vocabulary.spellings
        for token, mass in zip(map(int, tokens), map(float, masses), strict=True):
            text = path.text + spellings[token]
            if self._stems is None or _word_so_far(text) in self._stems:
                yield _Path(mass, (*path.tokens, token), text)

    def _offer(self, paths: Iterator[_Path]) -> None:
        if (path := next(paths, None)) is not None:
            heapq.heappush(self._open, (-path.mass, next(self._numbers), path, paths))


def _word_so_far(text: bytes) -> bytes:
    """Without its leading space, what ends it, or a last character that is not complete."""
    return word_start(text.removeprefix(b" "))[0]
