"""Splits a context and its continuation into tokens, as lm-evaluation-harness does."""

import re

import numpy as np

from logitd._arrays import Ids
from logitd._text.tokenizer import Tokenizer

_WORD_START = re.compile(r"(?<=[^\W_]) (?=[^\W\d_])")
_TAIL_CHARACTERS = 512


class Context:
    """A text that continuations follow. Whitespace at its end counts as theirs."""

    def __init__(self, tokenizer: Tokenizer, text: str, add_bos: bool | None = None) -> None:
        self._tokenizer = tokenizer
        self._add_bos = add_bos
        self._text = text.rstrip()
        self._space = text[len(self._text) :]
        self.ids = tokenizer.encode(self._text, add_bos)
        self._tail = self._find_tail()

    def _find_tail(self) -> tuple[str, Ids] | None:
        """The last words of a long context, so that no continuation encodes all of it again."""
        if len(self._text) < 2 * _TAIL_CHARACTERS:
            return None
        word = _WORD_START.search(self._text, len(self._text) - _TAIL_CHARACTERS)
        if word is None or len(self._text) - word.start() < _TAIL_CHARACTERS // 2:
            return None
        text = self._text[word.start() :]
        ids = self._tokenizer.encode_fragment(text)
        return (text, ids) if np.array_equal(ids, self.ids[-len(ids) :]) else None

    def continuation(self, text: str) -> Ids:
        """The tokens that follow `ids`. Where one would span the join, the text's own."""
        text = self._space + text
        if not self._text:
            return self._tokenizer.encode(text, add_bos=False)
        if self._tail:
            tail, before = self._tail
            whole = self._tokenizer.encode_fragment(tail + text)
        else:
            before = self.ids
            whole = self._tokenizer.encode(self._text + text, self._add_bos)
        if len(whole) > len(before) and np.array_equal(whole[: len(before)], before):
            return whole[len(before) :].copy()
        return self._tokenizer.encode_fragment(text)
