import pytest

from logitd._replay import retries
from logitd._service.remote import upstream
from tests.remote.mock import KEY, mock_engine
from tests.replay.conftest import cli  # noqa: F401


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("LOGITD_REMOTE_API_KEY", KEY)
    monkeypatch.setattr(upstream, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_PAUSE", 0.001)
    with mock_engine() as engine:
        yield engine
