from tests.batch.conftest import cli
from tests.serving.conftest import encode, lm, service

__all__ = ["cli", "encode", "lm", "service"]
