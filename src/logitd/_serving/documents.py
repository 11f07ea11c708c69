"""Tokenises texts for scoring, each after its prefix token."""

from collections.abc import Iterator, Sequence

import numpy as np

from logitd._arrays import Ids, Places
from logitd._interface.service import Document, Text
from logitd._protocol.errors import RequestError
from logitd._protocol.warnings import Warnings
from logitd._serving.long_text import encode_all
from logitd._serving.model import Model
from logitd._text.tokenizer.display import joined_bytes, text_offsets
from logitd._text.tokenizer.tokenizer import lone_surrogate


def encode_documents(
    model: Model, texts: Sequence[Text], prefix_token: str | int | None, offsets: bool
) -> Iterator[Document | RequestError]:
    """As `Service.encode`."""
    prefix = None if prefix_token is None else model.prefix_id(prefix_token)
    is_whole = list(map(_is_whole, texts))
    strings = [
        text for text, ok in zip(texts, is_whole, strict=True) if ok and isinstance(text, str)
    ]
    encoded = encode_all(model.tokenizer, strings, offsets)
    for text, ok in zip(texts, is_whole, strict=True):
        try:
            if not ok:
                raise lone_surrogate()
            if isinstance(text, str):
                own, starts = next(encoded)
                yield _document(model, model.embeddable(own, "text"), starts, text, prefix)
            else:
                own = model.ids(text, "text")
                starts = np.array(text_offsets(model.tokenizer, own), np.int64)
                yield _document(model, own, starts, None, prefix)
        except RequestError as error:
            yield error.bare()


def _is_whole(text: Text) -> bool:
    """Whether it has no lone surrogate, which would fail the tokenizer's whole batch."""
    if isinstance(text, str) and not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _document(
    model: Model, own: Ids, starts: Places | None, text: str | None, prefix: int | None
) -> Document:
    """Puts the prefix before a text's ids. `text` is None if the ids came without one."""
    warnings, ids = Warnings(), model.prefixed(own, prefix)
    if text is None:
        data = joined_bytes(model.tokenizer, own)
        text, size = data.decode(errors="replace"), len(data)
    else:
        size = len(text.encode()) - model.note_dropped(text, warnings)
    if len(ids) == len(own):  # The text brought its own BOS, which is not scored.
        size -= len(model.tokenizer.token_bytes[ids[0]])
    if starts is not None and len(starts) != len(ids) - 1:
        # Any but the first of the tokens that were put before the text are scored.
        starts = np.pad(starts, (len(ids) - len(own), 0))[1:]
    return Document(text, ids, model.vocabulary.names[ids[0]], size, warnings.listed(), starts)
