"""Starts a private Ray on this machine, or joins a cluster."""

import importlib.util
import logging
import os
from typing import Any
from unittest.mock import patch

from logitd._protocol.errors import LoadError, missing_extra

LOCAL = "local"

_PRIVATE_ENVIRONMENT = {
    # Despite its name, this applies to Linux too. Ray then takes loopback as the node's address
    # and listens only there, where otherwise it asks for a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def connect(address: str, workers: int | None) -> Any:
    """Returns the `ray` module, connected. It reads its settings on import, so import it here."""
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("--ray", "ray")
    if address == LOCAL:
        os.environ.update(_PRIVATE_ENVIRONMENT)
    import ray

    # A worker's output would be forwarded to standard output, among the results.
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address == LOCAL:
            _start_private(ray, workers or 1, quiet)
        else:
            ray.init(address, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        raise LoadError(f"Cannot use Ray at {address!r}: {error}") from None
    return ray


def _start_private(ray: Any, workers: int, settings: dict[str, Any]) -> None:
    from ray._private.node import Node

    # Even with the dashboard and usage reporting off, Ray starts the dashboard's process, and that
    # asks three clouds' metadata servers where it is. No option stops it, and nothing needs it.
    with patch.object(Node, "start_api_server"):
        ray.init(
            LOCAL,
            num_cpus=workers,
            # A stated count skips the search for TPUs, which can ask a metadata server too.
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=256 << 20,
            **settings,
        )
