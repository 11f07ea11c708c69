"""Real client libraries, from the `clients` extra, against a real model.

Tests import them late, once the environment has told them to contact nobody else.
"""

import socket
from urllib.parse import urlsplit

import pytest

from tests.support.reference import GRANITE
from tests.support.server import server_process

SILENCED = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    # DSPy would download a price table.
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "INSPECT_TELEMETRY": "",
    "DO_NOT_TRACK": "1",
}
HOMES = ("DSPY_CACHEDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME")


@pytest.fixture(scope="package")
def server():
    with server_process(GRANITE) as server:
        yield server


@pytest.fixture(autouse=True)
def base_url(server, monkeypatch, tmp_path):
    """A later release of a library may call home in a new way. That is stopped, and fails."""
    url = f"{server.url}/v1"
    settings = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused", "no_proxy": "*"}
    for name, value in (SILENCED | dict.fromkeys(HOMES, str(tmp_path)) | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    ours, others = (urlsplit(url).hostname, urlsplit(url).port), []
    resolve, connect = socket.getaddrinfo, socket.socket.connect

    def check(address):
        if address != ours:
            others.append(address)
            raise ConnectionRefusedError(f"{address} is not the test's server.")

    def checked_resolve(host, port, *arguments, **options):
        check((host.decode() if isinstance(host, bytes) else host, port))
        return resolve(host, port, *arguments, **options)

    def checked_connect(self, address):
        check(address)
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", checked_resolve)
    monkeypatch.setattr(socket.socket, "connect", checked_connect)
    yield url
    assert not others
    assert "Traceback" not in server.log
