import pytest

import logitd
from logitd._batch import retries
from logitd._remote import upstream
from tests.batch.conftest import cli  # noqa: F401
from tests.remote.mock import KEY, listing, mock_engine


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("LOGITD_REMOTE_API_KEY", KEY)
    monkeypatch.setattr(upstream, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_PAUSE", 0.001)
    with mock_engine() as engine:
        yield engine


@pytest.fixture
def llama_cpp(engine):
    engine.models = listing(owner="llamacpp", meta={"n_ctx": 4096, "n_ctx_train": 8192})
    with logitd.load(engine.url) as lm:
        yield lm


@pytest.fixture
def vllm(engine):
    engine.models = listing(owner="vllm")
    with logitd.load(engine.url) as lm:
        yield lm


@pytest.fixture
def unknown(engine):
    with logitd.load(engine.url) as lm:
        yield lm
