"""Who may use the server: the API key, and web pages' origins."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from logitd._entrypoints.http.errors import error_response
from logitd._entrypoints.http.settings import ServerSettings
from logitd._protocol.errors import RequestError

_OPEN_PATHS = frozenset({"/", "/health", "/ready"})


def needs_key(path: str) -> bool:
    return path not in _OPEN_PATHS and not path.startswith("/static/")


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # Comparing digests hides the key's length too.
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if needs_key(scope["path"]) and not self._holds_key(Headers(scope=scope)):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            app = error_response(scope, RequestError(message, code="invalid_api_key", status=401))
        await app(scope, receive, send)

    def _holds_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


class OriginGuard:
    """Refuses other sites' pages before any work is done.

    CORS alone only hides the reply: a form or a `text/plain` POST runs without a preflight. And
    a site that points its own name at this machine (DNS rebinding) is "same origin" to the
    browser, so the name in `Host` has to be one that no outsider controls. A key makes that
    last check needless, as the site does not know it.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, loopback: bool) -> None:
        self._app = app
        self._origins = settings.allow_origin or ()
        self._names = {"localhost", settings.host.lower(), *map(_host_name, self._origins)}
        self._has_key = settings.api_key is not None
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        app = self._app if refusal is None else error_response(scope, refusal)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> RequestError | None:
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if "*" in self._origins or origin in self._origins:
            return None
        if origin is not None and not (_is_same_origin(origin, headers) and self._trusts(host)):
            return RequestError(
                f"Pages from {origin[:100]!r} may not use this server. Its operator can allow "
                "them with --allow-origin.",
                code="origin_not_allowed",
                status=403,
            )
        # Beyond loopback, programs reach the server by names that it cannot know.
        if self._loopback and not self._trusts(host):
            return RequestError(
                f"This server does not answer to the name {host[:100]!r}. Use localhost, or "
                "start it with --api-key or with --allow-origin for that name.",
                code="host_not_allowed",
                status=403,
            )
        return None

    def _trusts(self, host: str) -> bool:
        name = _host_name(f"//{host}")
        return self._has_key or name in self._names or _is_address(name)


def _is_same_origin(origin: str, headers: Headers) -> bool:
    # The browser's own word holds behind a proxy that rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return origin.partition("://")[2] == headers.get("host", "").lower() != ""


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
