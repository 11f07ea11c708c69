from tests.replay.conftest import cli  # noqa: F401
