from tests.batch.conftest import cli  # noqa: F401
