import httpx
import pytest

from tests.support.server import server_process
from tests.support.tiny import write_llama


@pytest.fixture(scope="package")
def long_model(tmp_path_factory):
    """Its context has room for a request that outlasts any test."""
    return write_llama(tmp_path_factory.mktemp("long-llama"), max_position_embeddings=200_000)


@pytest.fixture(scope="package")
def server(tiny_model):
    with server_process(tiny_model) as server:
        yield server


@pytest.fixture(scope="package")
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
