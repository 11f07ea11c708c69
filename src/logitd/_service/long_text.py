"""Tokenises a document in pieces, since a tokenizer needs so much memory for each character."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from logitd._arrays import Ids
from logitd._budget.account import Account
from logitd._text.tail import find_tail
from logitd._text.tokenizer import Tokenizer

TOKENISING_BYTES = 200
"""What the tokenizer takes for each character while it works."""

_PIECE = 1 << 16


def encode_long(tokenizer: Tokenizer, text: str, account: Account | None = None) -> Ids:
    """The ids of `tokenizer.encode(text, add_bos=False)`."""
    return np.concatenate(list(_pieces(tokenizer, text, partial(_encode, tokenizer, account))))


def _encode(tokenizer: Tokenizer, account: Account | None, text: str) -> Ids:
    if account is None:
        return tokenizer.encode(text, add_bos=False)
    with account.borrowing(TOKENISING_BYTES * len(text)):
        return tokenizer.encode(text, add_bos=False)


def _pieces(tokenizer: Tokenizer, text: str, encode: Callable[[str], Ids]) -> Iterator[Ids]:
    """Each piece starts with the tail of the one before, and takes over where the two agree."""
    start, end, done = 0, _PIECE, 0
    ids = encode(text[:end])
    while end < len(text):
        if tail := find_tail(tokenizer, text[start:end], ids):
            following = encode(tail.text + text[end : end + _PIECE])
            seam = len(tail.ids) - tail.shared
            if tail.kept_by(following) > seam and done <= len(ids) - tail.shared:
                yield ids[done : -tail.shared]
                start, end, done, ids = end - len(tail.text), end + _PIECE, seam, following
                continue
        # Doubling keeps the work linear where no seam can be found.
        end += end - start
        ids = encode(text[start:end])
    yield ids[done:]
