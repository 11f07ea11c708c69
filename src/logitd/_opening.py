"""Chooses between a model in this process and another server."""

from logitd._interface.options import Options
from logitd._interface.service import Service
from logitd._models.heads.find import Classes, find_heads
from logitd._models.loading.locate import locate


def open_service(options: Options) -> Service:
    """Raises `LoadError`. Each form imports only what it needs, which keeps start-up short."""
    if options.is_remote:
        from logitd._remote.service import RemoteService

        return RemoteService(options)

    from logitd._serving.local import LocalService

    return LocalService(options)


def classes_of(options: Options) -> Classes | None:
    """Those of a local model's classification head. No weights are read."""
    if options.is_remote:
        return None
    return find_heads(locate(options.model, options.revision, options.applied_adapter)).classes


def check_model(options: Options) -> None:
    """Refuses a model that cannot be found, and loads none. For one that is to run much later."""
    if options.is_remote:
        open_service(options).close()
    else:
        from logitd._serving.local import find_model

        find_model(options)
