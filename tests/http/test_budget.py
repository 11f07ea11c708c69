"""Uploads, preparing and slow readers, on a server with little memory for requests."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.responses import ENDLESS_RESPONSE, named_events_of
from tests.support.server import server_process, wait_for
from tests.support.wire import error_of, open_request

MB = 10**6
SHORT = {"prompt": "The sea", "max_tokens": 2, "seed": 1}


@pytest.fixture(scope="module")
def tight(long_model):
    flags = ("--request-memory", "40MB", "--client-timeout", 0.5)
    with (
        server_process(long_model, *flags) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield client
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def nothing_is_left(tight):
    yield
    wait_for(lambda: not (now := stats(tight))["request_memory_used"] and not now["active"])


def stats(client):
    return client.get("/v1/stats").json()


def connect(client):
    return socket.create_connection(("127.0.0.1", urlsplit(str(client.base_url)).port), 60)


def test_a_body_counts_at_its_parsed_size(tight):
    as_text = tight.post("/v1", json=SHORT | {"metadata": "[]," * MB})
    assert as_text.status_code == 200
    error = error_of(tight.post("/v1", json=SHORT | {"metadata": [[]] * MB}), 413)
    assert error["code"] == "memory_limit"
    assert "--request-memory" in error["message"]


def test_bodies_that_do_not_fit_together_wait_or_get_a_429(tight):
    data = json.dumps(SHORT | {"metadata": "x" * (10 * MB)}).encode()
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: tight.post("/v1", content=data), range(8)))
    expected = tight.post("/v1", json=SHORT).json()["choices"]
    assert 200 in [response.status_code for response in responses]
    for response in responses:
        if response.status_code == 200:
            assert response.json()["choices"] == expected
        else:
            assert error_of(response, 429)["code"] == "memory_full"
            assert response.headers["retry-after"] == "1"


def test_the_logprobs_that_a_response_keeps_are_counted(tight):
    body = ENDLESS_RESPONSE | {"max_output_tokens": 400, "top_logprobs": 400}
    assert error_of(tight.post("/v1/responses", json=body), 413)["code"] == "memory_limit"
    with tight.stream("POST", "/v1/responses", json=body | {"stream": True}) as stream:
        *_, error, failed = named_events_of(stream.read())
    assert (error["code"], failed["type"]) == ("memory_limit", "response.failed")


def test_a_stalled_upload_times_out(tight):
    with connect(tight) as connection:
        head = b"POST /v1 HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n"
        connection.sendall(head + b" " * MB)
        response = http.client.HTTPResponse(connection)
        response.begin()
        error = json.load(response)["error"]
    assert (response.status, error["code"]) == (408, "upload_stalled")
    assert "--client-timeout" in error["message"]


def test_a_client_that_never_reads_is_dropped_only_when_others_wait_for_its_memory(tight):
    body = {"prompt": "a", "n": 400_000, "max_tokens": 1, "temperature": 0}
    with open_request(str(tight.base_url), body) as connection:
        response = connection.getresponse()
        assert stats(tight)["request_memory_used"] > 5 * MB
        assert tight.post("/v1", json=SHORT | {"metadata": "x" * (11 * MB)}).status_code == 200
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_preparing_is_counted_and_stops_when_its_client_leaves(tight):
    url = str(tight.base_url)
    body = {"prompt": [f"{number} the keeper" for number in range(15_000)], "max_tokens": 100}
    computed = stats(tight)["tokens_computed"]
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(open_request(url, body))
        wait_for(lambda: stats(tight)["preparing"])
        assert tight.get("/ready").json()["active"]
    wait_for(lambda: not stats(tight)["active"])
    assert stats(tight)["tokens_computed"] - computed < 100_000
