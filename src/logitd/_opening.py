"""Chooses between a model in this process and another server."""

from logitd._interface.options import Options
from logitd._interface.service import Service


def open_service(options: Options) -> Service:
    """Raises `LoadError`. Each form imports only what it needs, which keeps start-up short."""
    if options.is_remote:
        from logitd._remote.service import RemoteService

        return RemoteService(options)

    from logitd._serving.local import LocalService

    return LocalService(options)


def check_model(options: Options) -> None:
    """Refuses a model that cannot be found, and loads none. For one that is to run much later."""
    if options.is_remote:
        open_service(options).close()
    else:
        from logitd._serving.local import find_model

        find_model(options)
