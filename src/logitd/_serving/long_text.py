"""Tokenises documents in pieces, since a tokenizer needs so much memory for each character."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np

from logitd._engine.budget.account import Account
from logitd._text.tokenizer.tail import find_tail
from logitd._text.tokenizer.tokenizer import Encoded, Tokenizer

TOKENISING_BYTES = 200
"""What the tokenizer takes for each character while it works."""

_PIECE = 1 << 16


def encode_all(tokenizer: Tokenizer, texts: Sequence[str], offsets: bool) -> Iterator[Encoded]:
    """As `tokenizer.encode_many`. Short texts go together, and a long one in pieces."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if size + len(text) > _PIECE:
            yield from tokenizer.encode_many(batch, offsets)
            batch, size = [], 0
        if len(text) > _PIECE:
            yield encode_long(tokenizer, text, offsets=offsets)
        else:
            batch.append(text)
            size += len(text)
    yield from tokenizer.encode_many(batch, offsets)


def encode_long(
    tokenizer: Tokenizer, text: str, account: Account | None = None, offsets: bool = False
) -> Encoded:
    """As `tokenizer.encode_many` for one text."""

    def encode(start: int, end: int) -> Encoded:
        part = text[start:end]
        with account.borrowing(TOKENISING_BYTES * len(part)) if account else nullcontext():
            ids, starts = tokenizer.encode_many([part], offsets)[0]
        return Encoded(ids, None if starts is None else start + starts)

    pieces = list(_pieces(tokenizer, text, encode))
    starts = [piece.offsets[kept] for piece, kept in pieces if piece.offsets is not None]
    ids = np.concatenate([piece.ids[kept] for piece, kept in pieces])
    return Encoded(ids, np.concatenate(starts) if offsets else None)


def _pieces(
    tokenizer: Tokenizer, text: str, encode: Callable[[int, int], Encoded]
) -> Iterator[tuple[Encoded, slice]]:
    """Each piece starts with the tail of the one before, and takes over where the two agree."""
    start, end, done = 0, _PIECE, 0
    piece = encode(start, end)
    while end < len(text):
        if tail := find_tail(tokenizer, text[start:end], piece.ids):
            following = encode(end - len(tail.text), end + _PIECE)
            seam = len(tail.ids) - tail.shared
            if tail.kept_by(following.ids) > seam and done <= len(piece.ids) - tail.shared:
                yield piece, slice(done, -tail.shared)
                start, end, done, piece = end - len(tail.text), end + _PIECE, seam, following
                continue
        # Doubling keeps the work linear where no seam can be found.
        end += end - start
        piece = encode(start, end)
    yield piece, slice(done, None)
