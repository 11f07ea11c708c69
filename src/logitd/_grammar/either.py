"""A reply that is either tool calls or content in a format."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from logitd._arrays import Floats
from logitd._engine.jobs.constraint import Constraint, follows
from logitd._engine.sampling import log_total
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._native import log_add
from logitd._text.chat.forms import ReplyForm
from logitd._text.chat.reply import ReplySplitter

_CALLS, _CONTENT = 0, 1


class CallsOrContent:
    """A `Constraint` that follows two grammars for as long as the text fits both.

    One grammar for both would not do, as its greedy lexer would choose a side at the first `{`.

    A model that has its tool's result wants to answer in prose. With that masked, another call is
    often likelier than the format, and an agent never ends. So if `prose_is_content`, the mass
    that both grammars mask goes to the content's tokens.
    """

    def __init__(
        self,
        calls: Constraint,
        content: Constraint,
        form: ReplyForm,
        vocabulary: GrammarVocabulary,
        prose_is_content: bool,
    ) -> None:
        self._prose_is_content = prose_is_content
        self.size = calls.size + content.size
        self.named_ids = (*calls.named_ids, *content.named_ids)
        self._sides = [calls, content]
        self._form = form
        self._vocabulary = vocabulary
        self._length = 0
        self._shared: list[int] = []
        """The tokens that both sides have taken."""
        self._chosen: int | None = None
        self._splitter = ReplySplitter(form)

    @property
    def _open(self) -> list[Constraint]:
        return self._sides if self._chosen is None else [self._sides[self._chosen]]

    @property
    def complete(self) -> bool:
        return any(side.complete for side in self._open)

    @property
    def exhausted(self) -> bool:
        return all(side.exhausted for side in self._open)

    def exhausted_by(self, tokens: Sequence[int]) -> bool:
        if not any(side.exhausted_by(tokens) for side in self._open):
            return False
        return follows(twin := self.copy(), tokens) and twin.exhausted

    def apply(self, logprobs: Floats) -> None:
        if self._chosen is not None:
            self._sides[self._chosen].apply(logprobs)
            return
        calls, content = logprobs.copy(), logprobs.copy()
        self._sides[_CALLS].apply(calls)
        self._sides[_CONTENT].apply(content)
        if self._prose_is_content and (allowed := log_total(content)) > -np.inf:
            prose = log_total(np.where(np.maximum(calls, content) > -np.inf, -np.inf, logprobs))
            content += np.float32(log_add(allowed, prose) - allowed)
        np.maximum(calls, content, out=logprobs)

    def forced(self) -> list[int]:
        return [] if self._chosen is None else self._sides[self._chosen].forced()

    def allows(self, token: int) -> bool:
        return any(side.allows(token) for side in self._open)

    def advance(self, token: int) -> None:
        if self._chosen is None:
            self._choose(token)
        for side in self._open:
            side.advance(token)
        self._length += 1

    def _choose(self, token: int) -> None:
        self._read(token)
        # Content that reads as a call would be reported as one, with arguments that nobody checked.
        if not self._sides[_CALLS].allows(token):
            self._chosen = _CONTENT
        elif self._splitter.calls or not self._sides[_CONTENT].allows(token):
            self._chosen = _CALLS
        else:
            self._shared.append(token)

    def _read(self, token: int) -> None:
        if token not in self._vocabulary.ends:
            self._splitter.feed(self._vocabulary.tokens[token])

    def retreat(self, count: int) -> None:
        self._length -= count
        for side in self._open:
            side.retreat(count)
        if self._length > len(self._shared):
            return
        if self._chosen is not None:
            self._sides[1 - self._chosen].retreat(len(self._shared) - self._length)
        del self._shared[self._length :]
        self._chosen, self._splitter = None, ReplySplitter(self._form)
        for token in self._shared:
            self._read(token)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._sides = [side.copy() for side in self._sides]
        twin._shared = self._shared.copy()
        twin._splitter = copy.copy(self._splitter)
        return twin

    def in_any_spelling(self) -> Self:
        twin = self.copy()
        twin._prose_is_content = False  # Its callers want the model's own weights.
        twin._sides = [side.in_any_spelling() for side in self._sides]
        return twin
