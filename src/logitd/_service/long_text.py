"""Tokenises a document in pieces, since a tokenizer needs over 100 bytes for each character."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from logitd._arrays import Ids
from logitd._text.tokenizer import Tokenizer

_PIECE = 1 << 18
_OVERLAP = 256
_TRIES = 16
_WORD_END = re.compile(r"(?<=\S)(?=\s)")


def encode_long(tokenizer: Tokenizer, text: str) -> Ids:
    """The ids of `tokenizer.encode(text, add_bos=False)`."""
    seams = [*_seams(tokenizer, text), len(text)]
    pieces = [tokenizer.encode(text[: seams[0]], add_bos=False)]
    for start, end in pairwise(seams):
        # The lead takes whatever a tokenizer does to the start of a text.
        lead = tokenizer.encode(text[start - _OVERLAP : start], add_bos=False)
        pieces.append(tokenizer.encode(text[start - _OVERLAP : end], add_bos=False)[len(lead) :])
    return np.concatenate(pieces)


def _seams(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Ends of words, about a piece apart, at which what follows changes no token before."""
    for near in range(_PIECE, len(text), _PIECE):
        for word in islice(_WORD_END.finditer(text, near, near + _PIECE), _TRIES):
            at = word.start()
            lead = tokenizer.encode(text[at - _OVERLAP : at], add_bos=False)
            across = tokenizer.encode(text[at - _OVERLAP : at + _OVERLAP], add_bos=False)
            if np.array_equal(lead, across[: len(lead)]):
                yield at
                break
