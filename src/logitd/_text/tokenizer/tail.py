"""The end of a long text, which can stand for all of it when more text is appended."""

from typing import NamedTuple

import numpy as np

from logitd._arrays import Ids, shared_length
from logitd._text.tokenizer.tokenizer import Tokenizer

_CHARACTERS = 192
# In a run such as "=====" or "00000", only some starts fall in step with the text's own tokens.
_STARTS = 64


class Tail(NamedTuple):
    text: str
    ids: Ids
    """Of `text` alone. The first few may not be the long text's, as the cut falls anywhere."""
    shared: int
    """How many of the last ids are the long text's too."""

    def kept_by(self, extended: Ids) -> int:
        """How many of `ids` remain at the start of the ids of `text` and more."""
        return shared_length(self.ids, extended)


def find_tail(tokenizer: Tokenizer, text: str, ids: Ids) -> Tail | None:
    """Finds an end of a text that is tokenised as in its `ids`. None if it is short."""
    if len(text) < 2 * (_CHARACTERS + _STARTS):
        return None
    for length in range(_CHARACTERS, _CHARACTERS + _STARTS):
        own = tokenizer.encode(text[-length:], add_bos=False)
        shared = len(own) // 2
        if shared and np.array_equal(own[-shared:], ids[-shared:]):
            return Tail(text[-length:], own, shared)
    return None
