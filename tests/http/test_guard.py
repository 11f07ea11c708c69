import asyncio
import subprocess

import httpx
import pytest
from starlette.responses import Response

from logitd._entrypoints.http import server as process
from logitd._entrypoints.http.guard import OriginGuard
from logitd._entrypoints.http.settings import ServerSettings
from tests.support.server import SERVE, server_process
from tests.support.wire import error_of

KEY = "sk-test-4f9a"
FRIEND = "https://friend.test"
BODY = b'{"prompt": "a", "max_tokens": 1}'


@pytest.fixture(scope="module")
def keyed_server(tiny_model):
    flags = ["--allow-origin", "HTTPS://Friend.test:443/"]
    with server_process(tiny_model, *flags, env={"LOGITD_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(keyed_server):
    with httpx.Client(base_url=keyed_server.url) as client:
        yield client


@pytest.mark.parametrize(
    "value",
    [b"", b"Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", b"Bearer \xe9"],
)
def test_a_wrong_key_is_a_401(keyed, value):
    response = keyed.post("/v1", content=BODY, headers={"Authorization": value})
    assert error_of(response, 401)["code"] == "invalid_api_key"
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/v1/models", "/v1/stats", "/metrics", "/openapi.json"])
def test_these_need_the_key(keyed_server, keyed, path):
    error_of(keyed.get(path), 401)
    assert keyed.get(path, headers={"Authorization": f"bearer {KEY}"}).status_code == 200
    assert KEY not in keyed_server.log


@pytest.mark.parametrize("path", ["/health", "/ready", "/", "/static/index.html"])
def test_these_need_no_key(keyed, path):
    assert keyed.get(path).status_code == 200


def test_the_open_folder_leads_to_no_other_route(keyed):
    error_of(keyed.get("/static/%2e%2e/v1/models"), 404)


def test_an_allowed_origin_passes_its_preflight_and_can_read_errors(keyed):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = keyed.options("/v1", headers={"Origin": FRIEND} | asked)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    for key, status in (KEY, 200), ("wrong", 401):
        headers = {"Origin": FRIEND, "Authorization": f"Bearer {key}"}
        response = keyed.post("/v1", content=BODY, headers=headers)
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == FRIEND


@pytest.mark.parametrize("origin", ["https://other.test", "null", "http://127.0.0.1:1", ""])
def test_a_simple_post_from_another_origin_does_no_work(client, origin):
    before = client.get("/v1/stats").json()
    response = client.post(
        "/v1", content=BODY, headers={"Origin": origin, "Content-Type": "text/plain"}
    )
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    assert "access-control-allow-origin" not in response.headers
    assert client.get("/v1/stats").json() == before


def test_the_servers_own_page_may_post(server, client):
    assert client.post("/v1", content=BODY, headers={"Origin": server.url}).status_code == 200


def test_a_rebound_name_can_neither_read_nor_post(client):
    headers = {"Host": "rebound.test:8080"}
    assert error_of(client.get("/v1/models", headers=headers), 403)["code"] == "host_not_allowed"
    headers["Origin"] = "http://rebound.test:8080"
    error_of(client.post("/v1", content=BODY, headers=headers), 403)


BOX = {"Host": "box.test:8080"}
PAGE_ON_BOX = BOX | {"Origin": "http://box.test:8080"}
PROXIED = {"Host": "127.0.0.1:8080", "Origin": "https://proxy.test"}


@pytest.mark.parametrize(
    ("settings", "loopback", "headers", "allowed"),
    [
        ({}, True, {"Host": "localhost:8080", "Origin": "http://localhost:8080"}, True),
        ({}, True, {"Host": "[::1]:8080", "Origin": "http://[::1]:8080"}, True),
        ({}, True, {"Host": "localhost.rebound.test"}, False),
        ({}, True, {"Host": "[::1"}, False),
        ({"allow_origin": ("*",)}, True, {"Origin": "https://any.test"}, True),
        ({"allow_origin": ("http://box.test:8080",)}, True, BOX, True),
        ({"allow_origin": (FRIEND,)}, True, {"Origin": FRIEND + ".other.test"}, False),
        ({}, True, PROXIED | {"Sec-Fetch-Site": "same-origin"}, True),
        ({}, True, PROXIED | {"Sec-Fetch-Site": "same-site"}, False),
        ({}, False, BOX, True),
        ({}, False, PAGE_ON_BOX, False),
        ({"api_key": KEY}, False, PAGE_ON_BOX, True),
        ({"api_key": KEY}, False, BOX | {"Origin": "https://other.test"}, False),
    ],
)
def test_which_names_and_origins_pass(settings, loopback, headers, allowed):
    guard = OriginGuard(Response(), ServerSettings(**settings), loopback)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(guard), base_url="http://127.0.0.1")
    response = asyncio.run(client.post("/v1", headers=headers))
    assert response.status_code == (200 if allowed else 403)


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--allow-origin", "friend.test"]])
def test_a_guard_that_could_not_work_stops_the_start(tiny_model, flags):
    command = [*SERVE, "--model", tiny_model, "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert flags[0] in done.stderr


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [("0.0.0.0", None, 1), ("::", None, 1), ("0.0.0.0", KEY, 0), ("::1", None, 0)],
)
def test_a_warning_beyond_loopback_without_a_key(monkeypatch, address, key, warned):
    warnings = []
    monkeypatch.setattr(process.logger, "warning", lambda *words: warnings.append(words))
    process.warn_if_exposed(address, ServerSettings(api_key=key))
    assert len(warnings) == warned
