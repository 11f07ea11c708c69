"""Sizes in bytes, as people type them."""

import re
from decimal import Decimal

from logitd._protocol.errors import LoadError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """`512MB` counts in thousands and `512MiB` in 1024s. A bare number is bytes."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise LoadError(f"{size!r} is not a size. Write one such as 512MB, 2GiB or 1000000.")
    number, prefix, binary = match.groups()
    power = " kmgt".index(prefix.lower()) if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)
