"""What the other server says that it serves, and how a change in that is noticed."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from logitd._interface.options import Options
from logitd._interface.service import Json, ServedAdapter
from logitd._protocol.wire import dumps
from logitd._remote.upstream import Upstream

LLAMA_CPP, VLLM = "llamacpp", "vllm"

_LLAMA_CPP_WEIGHTS = ("vocab_type", "n_vocab", "n_embd", "n_params", "size", "ftype")
_MOST_MARKS = 1024

_Marks = dict[tuple[object, str], str]
"""What a reply says of its model, by the model that was asked for and the field."""

logger = logging.getLogger("logitd")


class Card(NamedTuple):
    names: list[str]
    owner: object
    """vLLM, llama.cpp and logitd each put their own name here."""
    name: str
    max_context: int | None
    slot_context: int | None
    """llama.cpp's, which it does not call `max_model_len`."""
    full_context: int | None
    window_start: tuple[int, ...] | None
    """None unless it is a logitd that says."""
    fingerprint: str
    identity: str
    adapters: list[ServedAdapter]

    @property
    def is_known(self) -> bool:
        """Whether it is another engine whose departures from OpenAI's API are known."""
        return self.owner in (LLAMA_CPP, VLLM)


def _read_card(cards: list[Json], address: str, options: Options, clues: list[str]) -> Card:
    card = cards[0] if cards else {}
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}
    start = card.get("window_start")
    return Card(
        names=[each["id"] for each in cards],
        owner=card.get("owned_by"),
        name=options.served_name or card.get("id") or address,
        max_context=_count(card.get("max_model_len")),
        slot_context=_count(meta.get("n_ctx") or meta.get("n_ctx_train")),
        full_context=_count(card.get("full_context")),
        window_start=tuple(start) if isinstance(start, list) else None,
        **_signature(card, address, options, clues),
        adapters=[
            ServedAdapter(each["id"], **_signature(each, address, options, clues))
            for each in cards[1:]
            if each.get("parent")
        ],
    )


def _signature(card: Json, address: str, options: Options, clues: list[str]) -> dict[str, str]:
    """One model's fingerprint and identity."""
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}
    weights = [card.get("root"), *map(meta.get, _LLAMA_CPP_WEIGHTS), *clues]
    defaults = [dict(options.chat_defaults), options.score_completions]
    theirs = card.get("system_fingerprint")
    facts = [theirs or address, card.get("id"), defaults, *filter(None, weights)]
    is_theirs = isinstance(theirs, str) and not any(defaults) and not clues
    return {
        "fingerprint": str(theirs) if is_theirs else f"fp_{_digest(facts)}",
        "identity": _digest([card["identity"], defaults, clues] if card.get("identity") else facts),
    }


def _count(value: object) -> int | None:
    return value if isinstance(value, int) else None


def _digest(facts: object) -> str:
    return hashlib.sha256(dumps(facts)).hexdigest()[:16]


class CardTracker:
    """Reads the card again when the server may have been restarted with something else."""

    card: Card

    def __init__(self, upstream: Upstream, options: Options, adopt: Callable[[Card], None]) -> None:
        self._upstream = upstream
        self._options = options
        self._adopt = adopt
        self._reading = asyncio.Lock()
        self._read_at = 0
        """The upstream's epoch when the card was read."""
        self._marked_at = 0
        """Its count of interruptions when a mark was last new."""
        self._marks: dict[tuple[object, str], set[str]] = {}
        self._clues: list[str] = []

    async def read(self) -> None:
        epoch = self._upstream.epoch
        cards = await self._upstream.models()
        card = _read_card(cards, self._upstream.address, self._options, self._clues)
        if hasattr(self, "card") and card.identity != self.card.identity:
            logger.warning("The remote engine has changed its model, and now has %s.", card.name)
            self._marks.clear()
        self.card, self._read_at = card, epoch
        self._adopt(card)

    async def check(self, body: Json, reply: Json, epoch: int) -> None:
        """Rereads the card if this reply, begun in that epoch, may be another server's."""
        asked = body.get("model") if body.get("model") in self.card.names else None
        marks = {
            (asked, name): value
            for name in ("model", "system_fingerprint")
            if isinstance(value := reply.get(name), str)
        }
        if self._is_current(marks, epoch):
            return
        async with self._reading:
            if self._is_current(marks, epoch):
                return
            new = self._new(marks)
            # A pool of servers has several fingerprints, but none that comes only after an outage.
            interruptions, identity = self._upstream.interruptions, self.card.identity
            is_after_outage = interruptions != self._marked_at
            await self.read()
            is_unexplained = self.card.identity == identity and self.card.owner != "logitd"
            if is_after_outage and is_unexplained and new.keys() & self._marks.keys():
                self._clues = list(new.values())
                await self.read()
            for key, value in new.items():
                if len(seen := self._marks.setdefault(key, set())) >= _MOST_MARKS:
                    seen.pop()
                seen.add(value)
                self._marked_at = interruptions

    def _new(self, marks: _Marks) -> _Marks:
        return {key: value for key, value in marks.items() if value not in self._marks.get(key, ())}

    def _is_current(self, marks: _Marks, epoch: int) -> bool:
        # Another logitd's fingerprint says all that its card would.
        is_signed = self.card.owner == "logitd" and any(
            "system_fingerprint" in key for key in marks
        )
        return (is_signed or self._read_at >= epoch) and not self._new(marks)
