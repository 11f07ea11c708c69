"""Runs the server's process: its socket, its signals and its shutdown."""

import asyncio
import errno
import ipaddress
import logging
import resource
import socket
import sys
from contextlib import suppress
from types import FrameType

import uvicorn

from logitd._entrypoints.http.app import create_app
from logitd._entrypoints.http.errors import hide_exception_text
from logitd._entrypoints.http.settings import ServerSettings
from logitd._entrypoints.http.state import ServerState
from logitd._interface.options import Options
from logitd._opening import open_service
from logitd._protocol.errors import LoadError

logger = logging.getLogger("logitd")

_BACKLOG = 2048
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_FAREWELL_SECONDS = 2
# The engine waits this long for the GIL whenever another thread is busy. The default is 5 ms.
_SWITCH_SECONDS = 0.0005


def serve(options: Options, settings: ServerSettings) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    # The port comes first, so that nobody waits for a model only to hear that it is taken.
    with _listen(settings.host, settings.port) as listener, open_service(options) as service:
        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        warn_if_exposed(address, settings)
        sys.setswitchinterval(_SWITCH_SECONDS)
        _allow_many_connections()
        _gather_logs()
        state = ServerState(service, settings)
        config = uvicorn.Config(
            create_app(state, loopback),
            loop="asyncio",
            http="h11",  # Unlike httptools, it bounds the size of the headers.
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        _Server(config, state, url).run([listener])
    logger.info("Stopped.")


def warn_if_exposed(address: str, settings: ServerSettings) -> None:
    if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning(
            "Anyone who can reach %s can use this server. Set --api-key or LOGITD_API_KEY.", address
        )


class _Server(uvicorn.Server):
    """Shuts down gracefully: requests may finish for a while, and the rest get an error."""

    def __init__(self, config: uvicorn.Config, state: ServerState, url: str) -> None:
        super().__init__(config)
        self._state = state
        self._url = url
        self._grace_seconds = state.settings.shutdown_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("Serving %s at %s", self._state.service.model_name, self._url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._grace_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            logger.info(
                "Stopping. Requests in progress (%d) get %g s; a second signal ends them now.",
                count,
                self._grace_seconds,
            )
        deadline = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests(self) -> None:
        clock = asyncio.get_running_loop().time
        began = clock()
        while clock() - began < self._grace_seconds:  # A second signal shortens it meanwhile.
            await asyncio.sleep(0.05)
        self._state.turn_away()
        await asyncio.sleep(_FAREWELL_SECONDS)
        # Those still here have stopped sending their body or reading their reply.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LoadError(f"Port {port} is in use. Choose another with --port.") from None
        reason = getattr(error, "strerror", None) or error
        raise LoadError(f"Cannot listen on {host!r}, port {port}: {reason}") from None
    # asyncio turns Nagle's delay off only for sockets that are labelled as TCP.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def _gather_logs() -> None:
    """Sends the libraries' logs through our handlers, which escape control characters."""
    for handler in logger.handlers:
        handler.addFilter(hide_exception_text)
        for name in ("uvicorn", "asyncio"):
            logging.getLogger(name).addHandler(handler)


def _allow_many_connections() -> None:
    """Raises the soft limit on open files, as 256 or 1,024 is less than a full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
