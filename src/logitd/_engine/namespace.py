"""The parts of the token tree that share no cached tokens."""

import hmac
import secrets
from typing import NamedTuple

# With a secret key, no client can search for a salt that collides with another's.
_SALT_KEY = secrets.token_bytes(16)


class Namespace(NamedTuple):
    """The part of the tree for one adapter and one `cache_salt`."""

    adapter: int
    """Whose weights compute its tokens, as in `Segment`."""
    key: int
    """Its number in the tree."""

    @classmethod
    def of(cls, adapter: int, salt: str | None = None) -> "Namespace":
        if salt is None:
            return cls(adapter, adapter)
        message = f"{adapter} {salt}".encode(errors="surrogatepass")
        return cls(adapter, int.from_bytes(hmac.digest(_SALT_KEY, message, "sha256")[:8]) >> 2)


BASE = Namespace.of(0)
"""The model without an adapter, for requests without a salt."""
