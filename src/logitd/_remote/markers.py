"""Refuses a user's text in which a remote engine would read a chat marker as its token."""

import asyncio
import re
from collections.abc import Sequence

from logitd._interface.service import Json
from logitd._protocol.requests import ChatRequest
from logitd._protocol.validation import shown
from logitd._remote.card import LLAMA_CPP, Card
from logitd._remote.upstream import Upstream, remote_failure, unsupported

# The spellings that templates use. HTML's tags are left out, though some are tokens.
_LIKE_A_MARKER = re.compile(
    r"<(?=[^\s<>]*[|\uff5c_:])[^\s<>]{1,64}>|</?(?:s|bos|eos|think)>|\[/?[A-Z][A-Z_]{2,32}\]"
)


def plain_texts(request: ChatRequest) -> list[str]:
    """The parts of a chat that must stay text."""
    if request.parse_special:
        return []
    texts = [m.content or "" for m in request.messages if m.role in ("user", "tool")]
    return texts + [tool.model_dump_json() for tool in request.tools or ()]


def suspects(texts: Sequence[str]) -> list[str]:
    """Finds what looks like a marker in the texts."""
    return sorted({found for text in texts for found in _LIKE_A_MARKER.findall(text)})


async def refuse_markers(texts: Sequence[str], model: str, card: Card, upstream: Upstream) -> None:
    """Refuses suspects: those that are tokens on llama.cpp or vLLM, and any elsewhere."""
    markers = await asyncio.to_thread(suspects, texts)
    if markers and card.is_known:
        markers = await _tokens_among(markers, model, card, upstream)
    if markers:
        raise unsupported(
            "parse_special",
            f"A text holds {shown(markers[0])}, which the remote engine would read as a marker, "
            "and not as text. Remove it, or set `parse_special: true`.",
        )


async def _tokens_among(
    spellings: list[str], model: str, card: Card, upstream: Upstream
) -> list[str]:
    text = "\n".join(spellings)
    body: Json = {"prompt": text, "return_token_strs": True}
    if card.owner == LLAMA_CPP:
        body = {"content": text, "with_pieces": True}
    reply = await upstream.post("/tokenize", body | {"model": model})
    try:
        pieces = reply.get("token_strs") or [token["piece"] for token in reply["tokens"]]
        return sorted({str(piece).strip() for piece in pieces}.intersection(spellings))
    except (KeyError, TypeError):
        raise remote_failure("sent tokens that cannot be read.") from None
