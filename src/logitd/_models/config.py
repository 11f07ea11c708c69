"""Typed access to a model's config."""

from collections.abc import Mapping
from typing import Any, NoReturn

from logitd import _native
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._protocol.errors import LoadError

# The kinds of attention in `layer_types`.
SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR, INDEXED = "linear_attention", "indexed_attention"

_ACTIVATIONS = {
    "silu": _native.Activation.SILU,
    "swish": _native.Activation.SILU,
    "gelu": _native.Activation.GELU,
    "gelu_new": _native.Activation.GELU_TANH,
    "gelu_fast": _native.Activation.GELU_TANH,
    "gelu_pytorch_tanh": _native.Activation.GELU_TANH,
    "relu": _native.Activation.RELU,
    "relu2": _native.Activation.RELU_SQUARED,
    "sigmoid": _native.Activation.SIGMOID,
}
_MOST_LAYERS = 10_000


class Config:
    def __init__(self, model: str, values: Mapping[str, Any]) -> None:
        self.model = model
        self.values = values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Adds transformers' defaults, which a saved config may leave out."""
        return Config(self.model, {**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return Config(self.model, {**self.values, **values})

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def count(self, key: str, fallback: int | None = None) -> int:
        value = fallback if self.get(key) is None else self.get(key)
        if value is None and key not in self.values:
            # transformers may know a default.
            raise UnsupportedModelError(
                f"The cpu backend needs {key}, which the config of {self.model} leaves out."
            )
        if type(value) is not int or not 0 < value < 2**31:
            self.reject(key, "a positive integer")
        return value

    def number(self, key: str, fallback: float | None = None) -> float:
        value = fallback if self.get(key) is None else self.get(key)
        if not isinstance(value, int | float) or not 0 <= value < 1e38:
            self.reject(key, "a number that is not negative")
        return float(value)

    def layer_numbers(self, key: str = "num_hidden_layers") -> range:
        if self.count(key) > _MOST_LAYERS:
            self.reject(key, f"at most {_MOST_LAYERS:,}")
        return range(self.count(key))

    def per_layer(self, key: str) -> list[Any] | None:
        value, layers = self.get(key), len(self.layer_numbers())
        if value is not None and (not isinstance(value, list) or len(value) < layers):
            self.reject(key, "a list with an entry for each layer")
        return value and value[:layers]

    def indices(self, key: str) -> list[Any] | None:
        if not isinstance(value := self.get(key), list | None):
            self.reject(key, "a list of layer numbers")
        return value

    def section(self, key: str) -> "Config":
        if not isinstance(value := self.get(key) or {}, dict):
            self.reject(key, "an object")
        return Config(self.model, value)

    def activation(self, key: str) -> _native.Activation:
        if str(self.get(key)) not in _ACTIVATIONS:
            self.refuse(key)
        return _ACTIVATIONS[self.get(key)]

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        raise UnsupportedModelError(
            f"The cpu backend does not implement {key}={self.get(key)!r} of {self.model}."
        )

    def reject(self, key: str, expected: str) -> NoReturn:
        raise LoadError(
            f"In the config of {self.model}, {key} must be {expected}, not {self.get(key)!r}."
        )
