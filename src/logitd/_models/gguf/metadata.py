"""Typed access to the keys of a GGUF file, any of which may hold anything."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from logitd._protocol.errors import LoadError

_brief = reprlib.Repr()
_brief.maxstring = 80
quoted = _brief.repr
"""A value from the file, short and safe to print."""


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class Metadata:
    """A GGUF file's keys. A getter refuses an absent one, unless it is given a default."""

    model: str
    values: Mapping[str, Any]
    """Scalars, lists of strings and NumPy arrays."""
    prefix: str = ""

    def below(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(self.prefix + key, default)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            self.reject(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            self.reject(key, "true or false")
        return value

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value <= most:
            self.reject(key, f"an integer from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < 1e30:
            self.reject(key, "a number that is not negative")
        return value

    def texts(self, key: str) -> list[str]:
        if not isinstance(value := self.get(key), list):
            self.reject(key, "a list of strings")
        return value

    def array(self, key: str, length: int) -> NDArray[Any]:
        if not isinstance(value := self.get(key), np.ndarray) or len(value) != length:
            self.reject(key, f"a list of {length:,} numbers")
        return value

    def integers(self, key: str, length: int) -> list[int]:
        if (value := self.array(key, length)).dtype.kind not in "iu":
            self.reject(key, f"a list of {length:,} integers")
        found: list[int] = value.astype(np.int64).tolist()
        return found

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """One count for all the layers, or a list of them."""
        if not isinstance(value := self.get(key), np.ndarray):
            return [self.count(key, default, least=0)] * layers
        if len(value) < layers or value.dtype.kind == "f":
            self.reject(key, "a list with an integer for each layer")
        return [int(each) for each in value[:layers]]

    def reject(self, key: str, expected: str) -> NoReturn:
        if key not in self:
            raise LoadError(f"{self.model} lacks the key {self.prefix}{key}.")
        raise LoadError(
            f"In {self.model}, {self.prefix}{key} must be {expected}, not {quoted(self.get(key))}."
        )

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise LoadError(
            f"logitd does not implement {self.prefix}{key}={quoted(self.get(key))} of "
            f"{self.model}. {advice}".rstrip()
        )
