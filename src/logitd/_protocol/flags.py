"""Describes a dataclass's field as a flag, so that each option is declared once."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any, get_args

from logitd._protocol.errors import LoadError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE)
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@dataclass(frozen=True)
class Flag:
    """Goes in a field's `Annotated`. `max_prompts` is then `--max-prompts`."""

    help: str
    metavar: str | None = None
    """`N` is a whole number, and `SIZE` a number of bytes that may have a unit."""
    least: float = 1
    short: str | None = None
    most: int | None = None
    parser: Callable[[str], Any] | None = None
    """Raises `LoadError`."""


def flags_of(options: Any) -> dict[str, tuple[Any, Flag]]:
    """Give the type and the flag of each field of a dataclass that has one."""
    parts = {field.name: get_args(field.type) for field in fields(options)}
    return {name: each for name, each in parts.items() if each and isinstance(each[-1], Flag)}


def unescaped(text: str) -> str:
    """A shell's quotes leave `\\n` as two characters."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


def parse_size(size: str | int) -> int:
    """`512MB` counts in thousands and `512MiB` in 1024s. A bare number is bytes."""
    # pydantic's `ByteSize` would take 1,5GB for one byte.
    if (match := _SIZE.fullmatch(str(size))) is None:
        raise LoadError(f"{size!r} is not a size. Write one such as 512MB, 2GiB or 1000000.")
    number, prefix, binary = match.groups()
    power = " kmgt".index(prefix.lower()) if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)
