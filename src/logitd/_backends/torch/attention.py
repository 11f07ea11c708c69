"""Attention over the slots of the token tree, in the form that transformers can call."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from logitd._backends.base import Segment
from logitd._backends.torch.devices import indices
from logitd._backends.torch.tiles import Tile, lay_out

IMPLEMENTATION = "logitd"

# Arguments that reach an attention function and that eager attention ignores as well. The window
# is among them, because the mask's rule has it too, and in some families only the rule has it.
_IGNORED = {
    "cache_position",
    "dropout",
    "logits_to_keep",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


class CannotPackError(Exception):
    """A model cannot be packed. The message completes "one sequence at a time, as ..."."""


class KeyValueStore:
    """Keys and values by slot, for each attention call of a forward in turn."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        # Shapes differ between families, and between layers, so the first call decides them.
        if layer == len(self.layers):
            keys, values = (rows.new_empty(self._slots, *rows.shape[1:]) for rows in (key, value))
            self.layers.append((keys, values))
        keys, values = self.layers[layer]
        keys[slots], values[slots] = key, value
        return keys, values


class _NoLookUps(TorchFunctionMode):  # type: ignore[misc]
    """Stops a rule that reads a table by position, as the table has an entry for each row instead.

    On a GPU, one read past its end would fail all later work of the process.
    """

    def __torch_function__(
        self, function: Any, _types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            if any(isinstance(part, Tensor) and part.numel() > 1 for part in index):
                raise CannotPackError("its attention mask depends on more than positions")
        return function(*arguments, **options or {})


@dataclass
class _MaskRule:
    """Stands in for a mask: the model's own rule for which positions a position sees."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    _masks: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, index: tuple[object, ...]) -> "_MaskRule":
        """Allows a slice of all rows, which Gemma 4 takes of its mask."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise CannotPackError("it makes its own attention mask")
        return self

    def mask(self, number: int, tile: Tile) -> Tensor:
        """Returns a tile's mask as [run, query, key], made once for all layers with this rule."""
        if number not in self._masks:
            queries = tile.positions[:, :, None]
            keys = torch.arange(tile.slots.shape[1], device=queries.device)
            first = keys.new_zeros(1)
            with _NoLookUps():
                allowed = self.allows(first, first, queries, keys)
            self._masks[number] = allowed & (keys <= queries)
        return self._masks[number]


class PackedBatch:
    """The segments of one forward pass, laid out in tiles over the KV store."""

    def __init__(
        self, segments: Sequence[Segment], store: KeyValueStore, device: torch.device
    ) -> None:
        self._store = store
        self._new_slots = indices(np.concatenate([s.slots[s.start :] for s in segments]), device)
        self._tiles, self._places = lay_out(segments, device)
        self._calls = 0

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: _MaskRule,
        scoring: "_AttentionSettings",
    ) -> Tensor:
        """Stores the keys and values, and attends. All tensors are [row, head, dimension]."""
        # Writing first lets a segment read what an earlier one of this batch adds.
        keys, values = self._store.write(self._calls, self._new_slots, key, value)
        self._calls += 1
        outputs = [
            scoring.attend(
                _gather(query, tile.rows),
                _gather(keys, tile.slots),
                _gather(values, tile.slots),
                rule.mask(number, tile),
            ).flatten(0, 1)
            for number, tile in enumerate(self._tiles)
        ]
        return torch.cat(outputs).index_select(0, self._places)


def _gather(source: Tensor, index: Tensor) -> Tensor:
    """Gathers [run, head, item, dimension] from a source of [item, head, dimension]."""
    return source.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


@dataclass(frozen=True)
class _AttentionSettings:
    scale: float
    soft_cap: float | None
    sinks: Tensor | None

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attends within one tile, and returns [run, query, head, dimension]."""
        runs, heads, length, _ = query.shape
        groups = heads // keys.shape[1]
        # Heads that share keys become more queries of one head, so no key is copied for them.
        query = query.reshape(runs, keys.shape[1], groups * length, -1)
        mask = mask[:, None].expand(-1, groups, -1, -1).flatten(1, 2)[:, None]
        if self.soft_cap is None and self.sinks is None:
            output = torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, attn_mask=mask, scale=self.scale
            )
        else:
            output = self._weights(query, keys, mask, length).to(values.dtype) @ values
        return output.reshape(runs, heads, length, -1).transpose(1, 2)

    def _weights(self, query: Tensor, keys: Tensor, mask: Tensor, length: int) -> Tensor:
        scores = (query @ keys.mT).float() * self.scale
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        scores = scores.masked_fill(~mask, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().repeat_interleave(length).view(1, keys.shape[1], -1, 1)
        return torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], -1).softmax(-1)[..., :-1]


# Not every family hands extra arguments down to its attention, so the batch travels beside them.
current_batch: ContextVar[PackedBatch] = ContextVar("current_batch")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _MaskRule) or is_causal is False:
        raise CannotPackError("it makes its own attention mask")
    for name, argument in others.items():
        if name not in _IGNORED and argument is not None and argument is not False:
            raise CannotPackError(f"its attention takes `{name}`")
    scoring = _AttentionSettings(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        soft_cap=softcap,
        sinks=sinks if s_aux is None else s_aux,
    )
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return current_batch.get().attend(query, key, value, attention_mask, scoring)[None], None


def _mask(*, mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> _MaskRule:
    if use_vmap:
        raise CannotPackError("its attention mask depends on more than positions")
    return _MaskRule(mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
