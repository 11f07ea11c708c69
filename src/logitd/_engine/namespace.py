"""The parts of the token tree that share no cached tokens."""

import hmac
import secrets
from typing import NamedTuple

# With a secret key, no client can search for a salt that collides with another's.
_SALT_KEY = secrets.token_bytes(16)


class Namespace(NamedTuple):
    """The part of the tree for one adapter, one `cache_salt` and one layer of the logit lens."""

    adapter: int
    """Whose weights compute its tokens, as in `Segment`."""
    key: int
    """Its number in the tree."""
    lens: int = -1
    """As in `Segment`."""

    @classmethod
    def of(cls, adapter: int, salt: str | None = None, lens: int = -1) -> "Namespace":
        if salt is None and lens < 0:
            return cls(adapter, adapter)
        message = f"{adapter} {lens} {salt or ''}".encode(errors="surrogatepass")
        key = int.from_bytes(hmac.digest(_SALT_KEY, message, "sha256")[:8]) >> 2
        return cls(adapter, key, lens)


BASE = Namespace.of(0)
"""The model without an adapter, for requests without a salt."""
