"""The tokens of a finished chat, with a mask of those that a trainer counts."""

from itertools import pairwise

import numpy as np

from logitd._arrays import Ids, Places
from logitd._interface.texts import Chat, MaskedTokens
from logitd._protocol.errors import RequestError
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model
from logitd._serving.tools import note_fallback
from logitd._text.tokenizer.display import joined_bytes, text_offsets
from logitd._text.tokenizer.tokenizer import Tokenizer


def chat_tokens(model: Model, chat: Chat, prefix: int | None, warnings: Warnings) -> MaskedTokens:
    """A token counts if any of its characters does, as in transformers."""
    _refuse_huge(model, chat)
    transcript, form = model.template.transcript(chat.messages, chat.tools, chat.first)
    note_fallback(form, warnings)
    model.refuse_huge([transcript.text], "messages")
    own, characters = model.tokenizer.encode_with_spans(transcript.text)
    model.note_dropped(transcript.text, warnings)
    ids = _checked(model, own, prefix)
    starts, ends = np.array(characters, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(own), np.bool_)
    for start, end in transcript.spans():
        mask |= (starts < end) & (ends > start) & (start < end)
    mask = np.pad(mask, (len(ids) - len(own), 1))
    if mask[0]:
        raise RequestError("An assistant's turn needs a message before it.", "messages")
    edges = (np.flatnonzero(np.diff(mask)) + 1).tolist()
    if not edges:
        raise RequestError("The chat template writes nothing of the assistant's.", "messages")
    return MaskedTokens(ids, tuple(zip(edges[::2], edges[1::2], strict=True)), is_chat=True)


def chat_prompt(model: Model, chat: Chat, prefix: int | None, warnings: Warnings) -> Ids:
    """The ids after which the assistant replies."""
    _refuse_huge(model, chat)
    text, form = model.template.render(chat.messages, tools=chat.tools)
    note_fallback(form, warnings)
    model.refuse_huge([text], "messages")
    model.note_dropped(text, warnings)
    return _checked(model, model.tokenizer.encode(text, add_bos=False), prefix)


def _refuse_huge(model: Model, chat: Chat) -> None:
    """Some templates take minutes over very many messages."""
    calls = sum(len(message.get("tool_calls") or ()) for message in chat.messages)
    if (count := len(chat.messages) + calls) > model.max_context:
        raise model.too_long(f"The chat has {count:,} messages and calls", "messages")


def _checked(model: Model, own: Ids, prefix: int | None) -> Ids:
    ids = model.embeddable(own if prefix is None else model.prefixed(own, prefix), "messages")
    if len(ids) > model.max_context + 1:
        raise model.too_long(f"The chat has {len(ids):,} tokens", "messages")
    return ids


def counted_text(tokenizer: Tokenizer, tokens: MaskedTokens) -> tuple[str, int, Places]:
    """Spells the tokens that count: the text, its bytes, and where each token starts in it.

    Each turn starts a line, and so does its end, so that neither joins the word before.
    """
    lines, starts, size, base = [], list[int](), 0, 0
    for first, end in tokens.spans:
        run = tokens.ids[first:end]
        cuts = {0, *np.flatnonzero(np.isin(run, tokenizer.eos_ids)).tolist(), len(run)}
        for start, stop in pairwise(sorted(cuts)):
            data = joined_bytes(tokenizer, run[start:stop])
            lines.append(line := data.decode(errors="replace"))
            # Whitespace at a line's end would otherwise belong to the next turn's first word.
            last = max(len(line.rstrip()) - 1, 0)
            starts += (base + min(at, last) for at in text_offsets(tokenizer, run[start:stop]))
            size, base = size + len(data), base + len(line) + 1
    return "\n".join(lines), size, np.array(starts, np.int64)
