"""How tokens appear in a reply: their names, and where they lie in the text."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from logitd._arrays import Ids
from logitd._text.tokenizer.tokenizer import Tokenizer

_RESERVED = re.compile(r"token_id:\d+|bytes:(\\x[0-9a-f]{2})+")


def _name(token: int, data: bytes) -> str:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    if not text or (":" in text and _RESERVED.fullmatch(text)):
        return f"token_id:{token}"
    return text


def token_names(tokenizer: Tokenizer, vocab_size: int) -> list[str]:
    """A distinct name for each id of the tokenizer and of a head with `vocab_size` rows."""
    table = tokenizer.token_bytes + [b""] * (vocab_size - tokenizer.size)
    names = [_name(token, data) for token, data in enumerate(table)]
    if len(set(names)) == len(names):
        return names
    shared: dict[str, list[int]] = {name: [] for name, n in Counter(names).items() if n > 1}
    for token, name in enumerate(names):
        if name in shared:
            shared[name].append(token)
    for name, tokens in shared.items():
        # A low id does not mean common: `<0x41>` comes long before `A`.
        spelled = tokenizer.encode_fragment(name).tolist()
        usual = spelled[0] if len(spelled) == 1 and spelled[0] in tokens else tokens[0]
        for token in tokens:
            if token != usual:
                names[token] = f"token_id:{token}"
    return names


class OffsetCounter:
    """Gives the character offset of each next token, counting broken UTF-8 as U+FFFD."""

    def __init__(self, start: int = 0) -> None:
        self._characters = start
        self._partial = b""

    def add(self, data: bytes) -> int:
        if not data:
            return self._characters + bool(self._partial)
        if not self._partial and data.isascii():
            self._characters += len(data)
            return self._characters - len(data)
        self._read(data[:1])
        offset = self._characters - (not self._partial)
        if len(data) > 1:
            self._read(data[1:])
        return offset

    def _read(self, data: bytes) -> None:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._characters += len(text)
        self._partial = data[used:]


def _pieces(tokenizer: Tokenizer, ids: Ids | Sequence[int]) -> list[bytes]:
    table, size = tokenizer.token_bytes, tokenizer.size
    return [table[token] if token < size else b"" for token in np.asarray(ids).tolist()]


def joined_bytes(tokenizer: Tokenizer, ids: Ids | Sequence[int]) -> bytes:
    return b"".join(_pieces(tokenizer, ids))


def joined_text(tokenizer: Tokenizer, ids: Ids | Sequence[int]) -> str:
    """The text of a prompt that was given as ids."""
    return joined_bytes(tokenizer, ids).decode(errors="replace")


def _offsets(pieces: list[bytes]) -> list[int]:
    if all(map(bytes.isascii, pieces)):
        return [0, *accumulate(map(len, pieces))][:-1]
    return list(map(OffsetCounter().add, pieces))


def text_offsets(
    tokenizer: Tokenizer, ids: Ids | Sequence[int], text: str | None = None
) -> list[int]:
    """Where each token starts in `text`, which encoded to `ids`, or else in their `joined_text`."""
    pieces = _pieces(tokenizer, ids)
    if text is None:
        return _offsets(pieces)
    data = text.encode()
    for added in (0, len(tokenizer.start_ids)):
        if b"".join(pieces[added:]) == data:
            return [0] * added + _offsets(pieces[added:])
    # The tokenizer changed the text: a dummy prefix space, normalisation, or dropped bytes.
    starts = tokenizer.encode_many([text], offsets=True)[0].offsets
    assert starts is not None
    return [0] * (len(pieces) - len(starts)) + [int(start) for start in starts]
