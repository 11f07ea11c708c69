"""How the server is set up, apart from its service."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from logitd._protocol.errors import LoadError
from logitd._protocol.flags import Flag

_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://[a-z0-9._\[\]:-]+")
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_KEY = "Require this bearer token. Other users can see a flag, so prefer LOGITD_API_KEY."
_ORIGINS = "Let web pages from this origin use the server. Repeatable; * allows all."
_GRACE = "Time that requests in progress get after SIGTERM or Ctrl-C."
_STALL = "Time for which a client may stall in the middle of a request."


def _key(text: str) -> str:
    if not re.fullmatch(r"[ -~]+", key := text.strip()):
        raise LoadError("A key is one or more printable ASCII characters.")
    return key


def _origin(text: str) -> str:
    """Spell an origin as a browser does in `Origin`."""
    if text == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text.lower().removesuffix("/"))):
        raise LoadError(f"{text!r} is not an origin, such as https://example.com:3000.")
    return match[0].removesuffix(_USUAL_PORTS.get(match["scheme"], ""))


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: Annotated[str, Flag("The address to listen on.", "ADDRESS")] = "127.0.0.1"
    port: Annotated[int, Flag("0 picks a free one.", "PORT", 0, most=65535)] = 8080
    api_key: Annotated[str | None, Flag(_KEY, "KEY", parser=_key)] = field(default=None, repr=False)
    allow_origin: Annotated[list[str] | None, Flag(_ORIGINS, "ORIGIN", parser=_origin)] = None
    shutdown_timeout: Annotated[float, Flag(_GRACE, "SECONDS", 0)] = 10.0
    client_timeout: Annotated[float, Flag(_STALL, "SECONDS", 0.001)] = 30.0
    access_log: Annotated[bool, Flag("Log a line for each request.")] = True
