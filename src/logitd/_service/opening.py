"""Chooses between a model in this process and another server."""

from logitd._service.base import Service
from logitd._service.options import Options


def is_remote(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def open_service(options: Options) -> Service:
    """Raises `LoadError`. Each form imports only what it needs, which keeps start-up short."""
    if is_remote(options.model):
        from logitd._service.remote import RemoteService

        return RemoteService(options)

    from logitd._service.local import LocalService

    return LocalService(options)
