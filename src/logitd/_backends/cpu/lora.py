"""Fits an adapter's low-rank matrices to a model's linear layers, however those are fused."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Floats
from logitd._backends.adapter import Adapter
from logitd._backends.cpu.source import WRAPPERS
from logitd._backends.cpu.tensors import STORAGE, Tensor, read_safetensors
from logitd._backends.cpu.weights import Linear
from logitd._protocol.errors import LoadError

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_VOCABULARY = re.compile(r"\.(embed_tokens|embed_in|embed_out|wte|lm_head)\.")


class _Factors(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float


class Lora:
    """It notes which modules were taken, so that none is overlooked."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        sides: dict[str, dict[str, Tensor]] = {}
        for tensor in read_safetensors(adapter.weight_file):
            module, side = self._place(tensor)
            sides.setdefault(module, {})[side] = tensor
        self._factors = {
            WRAPPERS.sub("", module): self._paired(module, pair) for module, pair in sides.items()
        }
        if not sides or len(self._factors) < len(sides):
            problem = "two pairs of tensors for one layer" if sides else "no tensors"
            raise LoadError(f"The adapter {adapter.name} has {problem}.")
        self._untaken = set(self._factors)

    def updates(self, layers: Sequence[Linear], rounded: bool) -> list[_native.LowRankUpdate]:
        """For layers whose outputs lie side by side. Neighbouring pieces of a module share one."""
        updates, column = [], 0
        for name, neighbours in itertools.groupby(layers, lambda layer: layer.module.name):
            pieces = list(neighbours)
            if name in self._factors:
                updates.append(self._update(pieces, column, rounded))
            column += sum(piece.outputs for piece in pieces)
        return updates

    def check_all_taken(self) -> None:
        if self._untaken:
            self._adapter.refuse(
                f"has {self._factors[min(self._untaken)].down.name}, and logitd adapts only the "
                "linear layers of this model's text decoder, apart from its routed experts"
            )

    def _update(self, pieces: list[Linear], column: int, rounded: bool) -> _native.LowRankUpdate:
        module = pieces[0].module
        down, up, scale = self._factors[module.name]
        if (up.shape[0], down.shape[1]) != module.shape:
            raise LoadError(
                f"The adapter {self._adapter.name} was made for another model: its {module.name} "
                f"has the shape {(up.shape[0], down.shape[1])}, and the base's has {module.shape}."
            )
        self._untaken.discard(module.name)
        rows = np.concatenate([piece.module.rows for piece in pieces])
        return _native.LowRankUpdate(
            _matrix(down.floats()[:, module.columns], rounded),
            _matrix(up.floats()[rows], rounded),
            scale,
            column,
        )

    def _place(self, tensor: Tensor) -> tuple[str, str]:
        name, refuse = tensor.name, self._adapter.refuse
        if _VOCABULARY.search(name):
            refuse(
                f"has {name}, and logitd implements neither a grown vocabulary nor an adapter on "
                "the embedding or the head"
            )
        if not (factor := _FACTOR.fullmatch(name)) or len(tensor.shape) != 2:
            self._adapter.refuse(f"has {name}, which is not a LoRA matrix of a linear layer")
        if tensor.format not in STORAGE:
            refuse(f"has {name} in {tensor.format}, where logitd reads {', '.join(STORAGE)}")
        return factor["module"], factor["side"]

    def _paired(self, module: str, sides: dict[str, Tensor]) -> _Factors:
        adapter = self._adapter
        if missing := {"A", "B"} - sides.keys():
            raise LoadError(f"The adapter {adapter.name} lacks lora_{min(missing)} of {module}.")
        adapter.check_targets(module)
        rank, scale = adapter.rank_and_scale(module)
        down, up = sides["A"], sides["B"]
        if not down.shape[0] == up.shape[1] == rank:
            raise LoadError(
                f"The adapter {adapter.name} has the shapes {down.shape} and {up.shape} for "
                f"{module}, but its config calls for the rank {rank}."
            )
        return _Factors(down, up, scale)


def _matrix(weights: Floats, rounded: bool) -> _native.Matrix:
    matrix = _native.Matrix(weights.shape[0], weights.shape[1], _native.WeightFormat.F32, rounded)
    matrix.fill(0, weights)
    return matrix
