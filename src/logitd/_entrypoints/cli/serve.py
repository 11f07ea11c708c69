"""`logitd serve`."""

import re
from typing import Annotated

import typer

from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.http.settings import ServerSettings
from logitd._interface.options import Options

_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://[a-z0-9._\[\]:-]+")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def _key(text: str) -> str:
    key = text.strip()
    if not re.fullmatch(r"[ -~]+", key):
        raise typer.BadParameter("A key is one or more printable ASCII characters.")
    return key


def _origin(text: str) -> str:
    """Spell an origin as a browser does in `Origin`."""
    if text == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text.lower().removesuffix("/"))):
        raise typer.BadParameter(f"{text!r} is not an origin, such as https://example.com:3000.")
    return match[0].removesuffix(_USUAL_PORTS.get(match["scheme"], ""))


Host = Annotated[
    str,
    typer.Option(
        "--host", help="The address to listen on.", metavar="ADDRESS", envvar="LOGITD_HOST"
    ),
]
Port = Annotated[
    int,
    typer.Option(
        "--port", help="0 picks a free one.", min=0, max=65535, metavar="PORT", envvar="LOGITD_PORT"
    ),
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        help="Require this bearer token. Other users can see a flag, so prefer the variable.",
        parser=_key,
        metavar="KEY",
        envvar="LOGITD_API_KEY",
    ),
]
Origins = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-origin",
        help="Let web pages from this origin use the server. Repeatable; * allows all.",
        parser=_origin,
        metavar="ORIGIN",
        envvar="LOGITD_ALLOW_ORIGIN",
    ),
]


@with_options
def serve(
    host: Host = ServerSettings.host,
    port: Port = ServerSettings.port,
    api_key: ApiKey = None,
    allow_origin: Origins = None,
    shutdown_timeout: Annotated[
        float,
        typer.Option(
            help="Time that requests in progress get after SIGTERM or Ctrl-C.",
            min=0,
            metavar="SECONDS",
            envvar="LOGITD_SHUTDOWN_TIMEOUT",
        ),
    ] = ServerSettings.shutdown_timeout,
    client_timeout: Annotated[
        float,
        typer.Option(
            help="Time for which a client may stall in the middle of a request.",
            min=0.001,
            metavar="SECONDS",
            envvar="LOGITD_CLIENT_TIMEOUT",
        ),
    ] = ServerSettings.client_timeout,
    access_log: Annotated[
        bool, typer.Option(help="Log a line for each request.", envvar="LOGITD_ACCESS_LOG")
    ] = ServerSettings.access_log,
    *,
    options: Options,
) -> None:
    """Serve the HTTP API, with a playground at /."""
    from logitd._entrypoints.http import server

    settings = ServerSettings(
        host=host,
        port=port,
        api_key=api_key,
        allowed_origins=tuple(allow_origin or ()),
        shutdown_timeout=shutdown_timeout,
        client_timeout=client_timeout,
        access_log=access_log,
    )
    server.serve(options, settings)
