"""Fits an adapter's low-rank matrices to a model's linear layers, however those are fused."""

import itertools
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._models.loading.adapter import Adapter, layer_of
from logitd._models.source import WRAPPERS
from logitd._models.tensors import STORAGE, Tensor
from logitd._models.weights import Linear, Module
from logitd._protocol.errors import LoadError

_FACTOR = re.compile(
    r"base_model\.model\.(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])"
    r"(?(embedding)|\.weight)"
)
_KEYS_OR_VALUES = re.compile(r"(?P<attention>.+)\.[kv]_proj")


_Declare = Callable[[Linear], _native.MatrixRef]


def _widened(tensor: Tensor, columns: NDArray[np.intp] | slice = slice(None)) -> Linear:
    """A factor that reads as float32, with its columns in another order."""
    return Linear(tensor.widened(tensor.shape, lambda floats: floats[:, columns]))


class _Factors(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float


class Lora:
    """An adapter's matrices by module. It notes which were taken, so none is overlooked."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        sides: dict[str, dict[str, Tensor]] = {}
        for tensor in adapter.updates:
            module, side = self._place(tensor)
            sides.setdefault(module, {})[side] = tensor
        self._factors = {
            WRAPPERS.sub("", module): self._paired(module, pair) for module, pair in sides.items()
        }
        if len(self._factors) < len(sides):
            raise LoadError(f"The adapter {adapter.name} has two pairs of tensors for one layer.")
        if not sides:
            logging.getLogger("logitd").warning(
                "The adapter %s changes nothing that text goes through.", adapter.name
            )
        self._full_names = list(sides)
        self._in_base: set[str] = set()

    def updates(self, layers: Sequence[Linear], declare: _Declare) -> list[_native.LowRankUpdate]:
        """Declares the updates of fused layers. Neighbouring pieces of a module share one."""
        updates, column = [], 0
        for name, neighbours in itertools.groupby(layers, lambda layer: layer.module.name):
            pieces = list(neighbours)
            self._in_base.add(name)
            if name in self._factors:
                updates.append(self._update(pieces, column, declare))
            column += sum(piece.outputs for piece in pieces)
        return updates

    def embedding(
        self, module: Module, factor: float, declare: _Declare
    ) -> tuple[_native.MatrixRef, _native.LowRankUpdate] | None:
        """Declares an embedding's narrow table, and the update that takes its rows as they are."""
        self._in_base.add(module.name)
        if module.name not in self._factors:
            return None
        down, up, scale = self._fitted(module)
        rank = down.shape[0]
        same = Linear(down.widened((rank, rank), lambda _: np.eye(rank, dtype=np.float32)))
        update = _native.LowRankUpdate(declare(same), declare(_widened(up)), scale * factor, 0)
        return declare(_widened(down.transpose())), update

    def check_all_taken(self) -> None:
        """Refuse tensors that no layer took, and a base with more layers than it was made for."""
        adapter, depth = self._adapter, max(map(layer_of, self._in_base)) + 1
        for name in sorted(self._factors.keys() - self._in_base):
            tensor = self._factors[name].down.name
            if layer_of(name) >= depth:
                adapter.refuse_base(f"it has {tensor}, and the base has {depth} layers")
            if not self._is_shared(name):
                adapter.refuse(
                    f"has {tensor}, and logitd adapts only the embedding and the linear layers "
                    "of this model's text decoder, apart from its routed experts"
                )
        self._check_reaches(depth)

    def _check_reaches(self, depth: int) -> None:
        """Refuses a base that is deeper than the adapter's, though its width fits."""
        last = max(map(layer_of, self._factors), default=-1)
        for name, layer in itertools.product(self._full_names, range(last + 1, depth)):
            deeper = name.replace(f".{layer_of(name)}.", f".{layer}.", 1)
            is_bare = deeper != name and WRAPPERS.sub("", deeper) in self._in_base
            if is_bare and self._adapter.targets(deeper):
                self._adapter.refuse_base(
                    f"it ends at layer {last}, and its config also targets the base's {deeper}"
                )

    def _is_shared(self, name: str) -> bool:
        """Whether it makes keys or values in a layer that reuses another's, as in Gemma 4."""
        if not (found := _KEYS_OR_VALUES.fullmatch(name)):
            return False
        queries, keys = (f"{found['attention']}.{part}_proj" for part in "qk")
        return queries in self._in_base and keys not in self._in_base

    def _fitted(self, module: Module) -> _Factors:
        down, up, _ = factors = self._factors[module.name]
        if (up.shape[0], down.shape[1]) != module.shape:
            self._adapter.refuse_base(
                f"its {module.name} has the shape {(up.shape[0], down.shape[1])}, and the base's "
                f"has {module.shape}"
            )
        return factors

    def _update(
        self, pieces: list[Linear], column: int, declare: _Declare
    ) -> _native.LowRankUpdate:
        down, up, scale = self._fitted(module := pieces[0].module)
        rows = np.concatenate([piece.module.rows for piece in pieces])
        first, second = _widened(down, module.columns), _widened(up[rows])
        if module.transposed:
            first, second = Linear(second.weight.transpose()), Linear(first.weight.transpose())
        return _native.LowRankUpdate(declare(first), declare(second), scale, column)

    def _place(self, tensor: Tensor) -> tuple[str, str]:
        name, refuse = tensor.name, self._adapter.refuse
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
