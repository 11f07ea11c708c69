"""Makes tokens with a mask of every kind of text that can be scored."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from logitd._arrays import Ids, Places
from logitd._interface.texts import Chat, Document, Group, InContext, MaskedTokens, Pieces, Text
from logitd._protocol.errors import RequestError
from logitd._protocol.warnings import Warnings
from logitd._serving.long_text import encode_all, encode_long
from logitd._serving.model import Model
from logitd._serving.transcripts import chat_prompt, chat_tokens, counted_text
from logitd._text.scripts import ends_open, is_unspaced, space_between
from logitd._text.tokenizer.continuation import TokenisedContext
from logitd._text.tokenizer.display import joined_bytes, text_offsets
from logitd._text.tokenizer.tokenizer import Encoded, lone_surrogate


def encode_documents(
    model: Model, texts: Sequence[Text], prefix_token: str | int | None, offsets: bool
) -> Iterator[Document | RequestError]:
    """As `Service.encode`."""
    prefix = None if prefix_token is None else model.prefix_id(prefix_token)
    plain = [text if isinstance(text, str) and _is_whole(text) else None for text in texts]
    encoded = encode_all(model.tokenizer, [text for text in plain if text is not None], offsets)
    for text, string in zip(texts, plain, strict=True):
        encoder = _Encoder(model, prefix, offsets)
        try:
            yield encoder.any(text) if string is None else encoder.plain(string, next(encoded))
        except RequestError as error:
            yield error.bare()


def _is_whole(text: str) -> bool:
    """Whether it has no lone surrogate, which would fail the tokenizer's whole batch."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class _Encoder:
    """For one text, whose warnings it gathers."""

    def __init__(self, model: Model, prefix: int | None, offsets: bool) -> None:
        self._model, self._tokenizer, self._prefix = model, model.tokenizer, prefix
        self._has_offsets = offsets
        self._warnings = Warnings()

    def any(self, text: Text) -> Document:
        match text:
            case str():
                raise lone_surrogate()
            case Chat():
                tokens = chat_tokens(self._model, text, self._prefix, self._warnings)
                return self._document(tokens, *counted_text(self._tokenizer, tokens))
            case Group():
                return self._group(text, None, None)
            case InContext(context, Group() as group, join):
                return self._group(group, context, join)
            case InContext(context, str(own), join):
                return self._string(own, context, join)
            case InContext(context, list(ids)):
                return self._ids(ids, context)
        assert isinstance(text, list)
        return self._ids(text, None)

    def plain(self, text: str, encoded: Encoded) -> Document:
        own = self._model.embeddable(encoded.ids, "text")
        size = len(text.encode()) - self._model.note_dropped(text, self._warnings)
        return self._opening(self._model.prefixed(own, self._prefix), own, text, size, encoded[1])

    def _opening(self, ids: Ids, own: Ids, text: str, size: int, starts: Places | None) -> Document:
        """For a text with no context, of whose ids all but the first count."""
        if len(ids) == len(own):  # The text brought its own BOS.
            size -= len(self._tokenizer.token_bytes[ids[0]])
        if starts is not None:
            starts = np.pad(starts, (len(ids) - len(own), 0))[1:]
        return self._document(MaskedTokens.after(1, ids), text, size, starts)

    def _ids(self, given: list[int], context: str | list[int] | Chat | None) -> Document:
        own = self._model.ids(given, "text")
        data = joined_bytes(self._tokenizer, own)
        starts = np.array(text_offsets(self._tokenizer, own), np.int64)
        spelled = data.decode(errors="replace"), len(data), starts
        if context is None:
            return self._opening(self._started(own), own, *spelled)
        before = self._context(context)
        ids = np.concatenate([before, own])
        tokens = MaskedTokens.after(len(before), ids, isinstance(context, Chat))
        return self._document(tokens, *spelled)

    def _string(
        self, text: str, context: str | list[int] | Chat | None, join: str | None
    ) -> Document:
        tokenizer = self._tokenizer
        if context is None:
            return self.plain(text, encode_long(tokenizer, text, offsets=self._has_offsets))
        if isinstance(context, str):
            if join is None:
                join = "" if ends_open(context) else space_between(context, text)
            context += join
            before = self._context(context)
            split = TokenisedContext(tokenizer, context, before).split
            before, own = split(text) if text else (before, before[:0])
        else:
            before = np.concatenate([self._context(context), tokenizer.encode_fragment(join or "")])
            own = tokenizer.encode_fragment(text)
        # Spaces that end the context are a part of the text's first token.
        data = joined_bytes(tokenizer, own)
        lead = max(_leading_spaces(data) - _leading_spaces(text.encode()), 0)
        starts = np.maximum(self._starts(own, " " * lead + text) - lead, 0)
        size = lead + len(text.encode()) - self._model.note_dropped(text, self._warnings)
        ids = np.concatenate([before, self._model.embeddable(own, "text")])
        return self._document(MaskedTokens.after(len(before), ids), text, size, starts)

    def _group(
        self, group: Group, context: str | list[int] | Chat | None, join: str | None
    ) -> Document:
        text, pieces, cuts = _joined(group)
        if not _is_whole(text):
            raise lone_surrogate()
        first = self._string(text[: cuts[0]], context, join)
        ids, starts, size = [first.tokens.ids], [first.offsets], first.scored_bytes
        for start, end in pairwise(cuts):
            part = text[start:end]
            ids.append(self._model.embeddable(self._tokenizer.encode_fragment(part), "text"))
            starts.append(start + self._starts(ids[-1], part))
            size += len(part.encode()) - self._model.note_dropped(part, self._warnings)
        tokens = MaskedTokens.after(len(ids[0]) - first.tokens.size, np.concatenate(ids))
        known = np.concatenate([each for each in starts if each is not None] or [np.arange(0)])
        return self._document(tokens, text, size, known)._replace(pieces=pieces)

    def _context(self, context: str | list[int] | Chat) -> Ids:
        model = self._model
        if isinstance(context, Chat):
            return chat_prompt(model, context, self._prefix, self._warnings)
        if isinstance(context, list):
            return self._started(model.ids(context, "context"))
        ids = model.embeddable(encode_long(self._tokenizer, context).ids, "context")
        model.note_dropped(context, self._warnings)
        return model.prefixed(ids, self._prefix)

    def _started(self, ids: Ids) -> Ids:
        """Ids that start as the template starts a chat are a whole sequence, and need no prefix."""
        if self._prefix is None and len(ids) and ids[0] == self._model.template.first_marker:
            return ids
        return self._model.prefixed(ids, self._prefix)

    def _starts(self, ids: Ids, text: str) -> Places:
        starts = text_offsets(self._tokenizer, ids, text) if self._has_offsets else []
        return np.array(starts[len(starts) - len(ids) :], np.int64)

    def _document(
        self, tokens: MaskedTokens, text: str, size: int, starts: Places | None
    ) -> Document:
        model, length = self._model, len(tokens.ids)
        if tokens.is_chat and length > model.max_context + 1:
            raise model.too_long(f"The chat has {length:,} tokens", "messages")
        if tokens.has_context and length > model.full_context + 1:
            self._warnings.add(
                "context_cut",
                f"A text and its context have more than the model's {model.full_context:,} tokens, "
                "so they were scored in windows, which leave out the start of the context.",
            )
        name, starts = model.vocabulary.names[tokens.ids[0]], starts if self._has_offsets else None
        return Document(text, tokens, name, size, self._warnings.listed(), starts)


def _leading_spaces(data: bytes) -> int:
    return len(data) - len(data.lstrip(b" "))


def _joined(group: Group) -> tuple[str, Pieces, list[int]]:
    """Gives the text, its pieces, and the end of each part that is tokenised on its own.

    Pieces that no whitespace parts are tokenised apart, so that no token spans two.
    """
    parts, spans, cuts, size = list[str](), [], [], 0
    has_spaces = False
    for given in group.pieces:
        # Where we put the spaces in, a cell's padding would double them.
        piece, gap = given.strip(" ") if group.join is None else given, ""
        if piece and parts:
            last = parts[-1][-1]
            gap = space_between(last, piece) if group.join is None else group.join
            is_parted = group.join != "" and (last.isspace() or (gap + piece)[0].isspace())
            cuts += [] if is_parted else [size]
            has_spaces |= is_parted
        start, size = size + len(gap), size + len(gap) + len(piece)
        # A token that starts in whitespace belongs to the next piece.
        spans.append((start, size if group.join == "" else start + len(piece.rstrip())))
        parts += [gap + piece] if piece else []
    text = "".join(parts)
    is_lone = not cuts and group.join != "" and not any(map(is_unspaced, set(text)))
    return text, Pieces(spans, has_spaces or is_lone), [*cuts, size]
