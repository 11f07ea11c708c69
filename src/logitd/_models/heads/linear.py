"""A small linear layer on one hidden state. It runs on the host, in doubles, for every dtype."""

import decimal
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from logitd import _native
from logitd._arrays import Floats
from logitd._models.source import WRAPPERS
from logitd._models.tensors import Tensor, can_widen
from logitd._protocol.errors import LoadError


def _tanh(x: float) -> float:
    """In decimal, since the C library's last bit depends on the machine."""
    with decimal.localcontext(decimal.Context(prec=40)):
        shrunk = decimal.Decimal(-2 * abs(x)).exp()
        return float(((1 - shrunk) / (1 + shrunk)).copy_sign(decimal.Decimal(x)))


class LinearHead(NamedTuple):
    weight: Floats
    bias: Floats | None = None
    cap: float = 0
    """If not 0, each output is `cap * tanh(output / cap)`."""

    @classmethod
    def among(cls, tensors: Iterable[Tensor], stem: str, model: str) -> Self:
        """Reads `STEM.weight`, or a bare `weight`, and any `STEM.bias`."""
        named = {WRAPPERS.sub("", tensor.name): tensor for tensor in tensors}
        if (weight := named.get(f"{stem}.weight") or named.get("weight")) is None:
            raise LoadError(f"{model} lacks the tensor {stem}.weight of its head.")
        bias = named.get(f"{stem}.bias")
        if (
            len(weight.shape) != 2
            or not can_widen(weight.format)
            or (bias and (bias.shape != weight.shape[:1] or not can_widen(bias.format)))
        ):
            raise LoadError(f"{weight.name} of {model} is no linear layer that logitd reads.")
        return cls(np.ascontiguousarray(weight.floats()), bias.floats() if bias else None)

    def check(self, outputs: int | None, inputs: int, model: str) -> None:
        if self.weight.shape != (expected := (outputs or len(self.weight), inputs)):
            raise LoadError(
                f"A head of {model} has the shape {self.weight.shape}, but its config calls for "
                f"{expected}."
            )

    def __call__(self, state: Floats) -> Floats:
        out = np.array(_native.multiply_exactly(self.weight, state.tolist()), np.float32)
        if self.bias is not None:
            out += self.bias
        if self.cap:
            out[:] = [self.cap * _tanh(each / self.cap) for each in out.tolist()]
        return out
