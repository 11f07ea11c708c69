"""Splits a context and what follows it into tokens. Only the join is tokenised for each."""

from bisect import bisect_left

import numpy as np

from logitd._arrays import Ids
from logitd._text.tokenizer.tail import Tail, find_tail
from logitd._text.tokenizer.tokenizer import Tokenizer


class TokenisedContext:
    """A text that continuations follow, and its ids, which may start with a prefix token.

    Where one token would span the join, a continuation is tokenised on its own.
    """

    def __init__(self, tokenizer: Tokenizer, text: str, ids: Ids) -> None:
        self._tokenizer = tokenizer
        self.ids = ids
        tail = find_tail(tokenizer, text, ids)
        if tail is None:
            own = tokenizer.encode(text, add_bos=False)
            tail = Tail(text, own, len(own))
        self._tail = tail
        self._variants: dict[tuple[int, bytes], Ids] = {(0, b""): ids}

    def continuation(self, text: str) -> Ids:
        """The tokens that follow `ids`, as lm-evaluation-harness finds them."""
        tail = self._tail
        joined = self._tokenizer.encode(tail.text + text, add_bos=False)
        if len(joined) > tail.kept_by(joined) == len(tail.ids):
            return joined[len(tail.ids) :].copy()
        return self._tokenizer.encode_fragment(text)

    def split(self, text: str) -> tuple[Ids, Ids]:
        """The context's tokens and the text's, as they are when the two are one text.

        Spaces that end the context go with the text: `▁Paris` must hold one, so `▁`, `1` does too.
        """
        tail = self._tail
        joined, spans = self._tokenizer.encode_with_spans(tail.text + text)
        cut = bisect_left(spans, len(tail.text.rstrip(" ")), key=lambda span: span[0])
        kept = tail.kept_by(joined[:cut])
        undone, redone = len(tail.ids) - kept, joined[kept:cut]
        if undone > tail.shared or (cut and spans[cut - 1][1] > len(tail.text)):
            return self.ids, self._tokenizer.encode_fragment(text)
        key = undone, redone.tobytes()
        if key not in self._variants:
            self._variants[key] = np.concatenate([self.ids[: len(self.ids) - undone], redone])
        return self._variants[key], joined[cut:].copy()
