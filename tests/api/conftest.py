from tests.replay.conftest import cli
from tests.service.conftest import encode, lm, service

__all__ = ["cli", "encode", "lm", "service"]
