"""Refuses a user's text in which llama.cpp or vLLM would read a chat marker as its token."""

import asyncio
import re

from logitd._protocol.requests import ChatRequest
from logitd._protocol.validation import shown
from logitd._service.base import Json
from logitd._service.remote.card import LLAMA_CPP, Card
from logitd._service.remote.upstream import Upstream, remote_failure, unsupported

# The spellings that templates use. HTML's tags are left out, though some are tokens.
_LIKE_A_MARKER = re.compile(
    r"<(?=[^\s<>]*[|\uff5c_:])[^\s<>]{1,64}>|</?(?:s|bos|eos|think)>|\[/?[A-Z][A-Z_]{2,32}\]"
)


def _suspects(request: ChatRequest) -> list[str]:
    """What looks like a marker in the texts that must stay text."""
    if request.parse_special:
        return []
    texts = [m.content or "" for m in request.messages if m.role in ("user", "tool")]
    texts += [tool.model_dump_json() for tool in request.tools or ()]
    return sorted({found for text in texts for found in _LIKE_A_MARKER.findall(text)})


async def refuse_markers(request: ChatRequest, model: str, card: Card, upstream: Upstream) -> None:
    """Asks the engine whether any suspect is one token. Neither can be told to leave it as text."""
    if not (spellings := await asyncio.to_thread(_suspects, request)):
        return
    text = "\n".join(spellings)
    body: Json = {"prompt": text, "return_token_strs": True}
    if card.owner == LLAMA_CPP:
        body = {"content": text, "with_pieces": True}
    reply = await upstream.post("/tokenize", body | {"model": model})
    try:
        pieces = reply.get("token_strs") or [token["piece"] for token in reply["tokens"]]
        markers = {str(piece).strip() for piece in pieces}.intersection(spellings)
    except (KeyError, TypeError):
        raise remote_failure("sent tokens that cannot be read.") from None
    if markers:
        raise unsupported(
            "parse_special",
            f"A user's message or a tool holds {shown(min(markers))}, which the remote engine "
            "would read as a marker, and not as text. Remove it, or set `parse_special: true`.",
        )
