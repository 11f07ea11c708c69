"""The plain path: one sequence at a time, through the model's own attention and cache."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from logitd._arrays import Ids, shared_length
from logitd._backends.base import Segment
from logitd._backends.torch.devices import indices
from logitd._backends.torch.network import Network

_MAX_PATHS = 16
# Eager attention holds rows x keys scores, so a long span goes through in pieces.
_SPAN_ROWS = 512
# About how many tokens of a fresh pass cost as much as one single step.
_STEP_COST = 16


class Resume(Enum):
    """How a model's cache can be continued. Some recurrent layers take only one token a call."""

    SPANS = "spans"
    STEPS = "steps"
    NEVER = "never"


@dataclass(eq=False)
class _CachedPath:
    """The model's own cache after `tokens`."""

    tokens: Ids
    slots: Ids
    """The same tokens in other slots are under another `cache_salt`, and must not be shared."""
    cache: Any

    def reach(self, segment: Segment) -> int:
        """How many of the segment's old tokens this can stand for."""
        shared = shared_length(self.tokens, segment.tokens[: segment.start])
        shared = shared_length(self.slots[:shared], segment.slots)
        return shared if shared == len(self.tokens) or self._can_crop() else 0

    def _can_crop(self) -> bool:
        # Recurrent state cannot be rewound, and a full window has dropped what it would need.
        return type(self.cache) is DynamicCache and all(
            type(layer) is DynamicLayer
            or (
                type(layer) is DynamicSlidingWindowLayer and len(self.tokens) < layer.sliding_window
            )
            for layer in self.cache.layers
        )


class PlainRunner:
    """Keeps the caches of the latest paths, and recomputes whatever they lack."""

    def __init__(self, network: Network, resume: Resume) -> None:
        self._network = network
        self._resume = resume
        self._paths: list[_CachedPath] = []
        self._capacity = 0

    def token_bytes(self) -> int:
        if self._resume is Resume.NEVER:
            return 0
        # The difference leaves out recurrent state, which does not grow.
        sizes = []
        for length in (2, 3):
            _, cache = self._extend(None, np.zeros(length, np.int32), 0, length)
            sizes.append(sum(tensor.nbytes for tensor in _tensors(cache, set())))
        return max(sizes[1] - sizes[0], 0)

    def allocate(self, slots: int) -> None:
        self._paths.clear()
        self._capacity = slots

    def run(self, segments: Sequence[Segment]) -> Tensor:
        return torch.cat([self._run(each, segments[i + 1 :]) for i, each in enumerate(segments)])

    def _run(self, segment: Segment, later: Sequence[Segment]) -> Tensor:
        tokens = segment.tokens
        if self._resume is Resume.NEVER:
            states, _ = self._network.states(indices(tokens, self._network.device), use_cache=False)
            return states[segment.start :].clone()

        cache, done = self._take_cache(segment, later)
        stride = _SPAN_ROWS if self._resume is Resume.SPANS else 1 if done else len(tokens)
        pieces = []
        for begin in range(done, len(tokens), stride):
            states, cache = self._extend(cache, tokens, begin, min(begin + stride, len(tokens)))
            pieces.append(states[max(segment.start - begin, 0) :])
        self._keep(_CachedPath(tokens.copy(), segment.slots.copy(), cache))
        return torch.cat(pieces)

    def _take_cache(self, segment: Segment, later: Sequence[Segment]) -> tuple[Any, int]:
        """A cache that is the caller's to extend, and how many tokens it holds."""
        # Of equals, the shortest needs the least cropping.
        path = max(self._paths, key=lambda t: (t.reach(segment), -len(t.tokens)), default=None)
        done = path.reach(segment) if path else 0
        missing = len(segment.tokens) - done
        too_many_steps = self._resume is Resume.STEPS and (missing - 4) * _STEP_COST > done
        if path is None or done == 0 or too_many_steps:
            return None, 0

        surplus = len(path.tokens) - done
        forks_here = any(other.start == done and path.reach(other) == done for other in later)
        if not surplus and not forks_here:
            self._paths.remove(path)
            return path.cache, done
        cache = copy.deepcopy(path.cache)
        if surplus:
            cache.crop(-surplus)
        return cache, done

    def _extend(self, cache: Any, tokens: Ids, begin: int, end: int) -> tuple[Tensor, Any]:
        network = self._network
        assert network.cache_name
        inputs = {network.cache_name: cache}
        if begin and network.takes_positions:
            inputs["position_ids"] = torch.arange(begin, end, device=network.device)[None]
        new = indices(tokens[begin:end], network.device)
        states, output = network.states(new, use_cache=True, **inputs)
        return states, getattr(output, network.cache_name)

    def _keep(self, path: _CachedPath) -> None:
        self._paths.append(path)
        del self._paths[:-_MAX_PATHS]
        while len(self._paths) > 1 and sum(len(t.tokens) for t in self._paths) > self._capacity:
            del self._paths[0]


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    """Every tensor inside a cache, whatever its class."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, seen)
    elif not callable(value):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in fields.values():
            yield from _tensors(item, seen)
