"""How the server is set up, apart from its service."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    """As browsers spell them, or `*`."""
    shutdown_timeout: float = 10.0
    """Seconds that requests in progress get after a signal to stop."""
    client_timeout: float = 30.0
    """Seconds that a client may stall while it sends, or while it reads and others wait."""
    access_log: bool = True
