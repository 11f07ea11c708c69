"""Tokenises a document in pieces, since a tokenizer needs over 100 bytes for each character."""

from collections.abc import Iterator

import numpy as np

from logitd._arrays import Ids
from logitd._text.tail import find_tail
from logitd._text.tokenizer import Tokenizer

_PIECE = 1 << 16


def encode_long(tokenizer: Tokenizer, text: str) -> Ids:
    """The ids of `tokenizer.encode(text, add_bos=False)`."""
    return np.concatenate(list(_pieces(tokenizer, text)))


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[Ids]:
    """Each piece starts with the tail of the one before, and takes over where the two agree."""
    start, end, done = 0, _PIECE, 0
    ids = tokenizer.encode(text[:end], add_bos=False)
    while end < len(text):
        if tail := find_tail(tokenizer, text[start:end], ids):
            following = tokenizer.encode(tail.text + text[end : end + _PIECE], add_bos=False)
            seam = len(tail.ids) - tail.shared
            if tail.kept_by(following) > seam and done <= len(ids) - tail.shared:
                yield ids[done : -tail.shared]
                start, end, done, ids = end - len(tail.text), end + _PIECE, seam, following
                continue
        # Doubling keeps the work linear where no seam can be found.
        end += end - start
        ids = tokenizer.encode(text[start:end], add_bos=False)
    yield ids[done:]
