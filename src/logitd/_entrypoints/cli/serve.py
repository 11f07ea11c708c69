"""`logitd serve`."""

from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.http.settings import ServerSettings
from logitd._interface.options import Options


@with_options
def serve(*, settings: ServerSettings, options: Options) -> None:
    """Serve the HTTP API, with a playground at /."""
    from logitd._entrypoints.http import server

    server.serve(options, settings)
