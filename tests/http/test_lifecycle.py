import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from tests.http.faulty import BREAKS_ENGINE, BREAKS_JOB, PRIVATE
from tests.support.responses import ENDLESS_RESPONSE, checked_stream, named_events_of
from tests.support.server import SERVE, server_process, wait_for
from tests.support.wire import ENDLESS, error_of, events_of, open_request

SHORT = {"prompt": "The sea", "max_tokens": 8, "seed": 1, "logprobs": 2}


def stats(server):
    return httpx.get(f"{server.url}/v1/stats", verify=False).json()


def wait_for_load(server, requests):
    wait_for(lambda: (now := stats(server))["active"] + now["queued"] == requests)


def post(server, body):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60, verify=False)


@pytest.fixture(scope="module")
def roomy(long_model):
    with server_process(long_model) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [("/v1", ENDLESS), ("/v1/responses", ENDLESS_RESPONSE)])
def test_a_client_that_leaves_stops_costing_work(roomy, path, body, stream):
    start = stats(roomy)["tokens_computed"]
    with open_request(roomy.url, body | {"stream": stream}, path):
        wait_for(lambda: stats(roomy)["tokens_computed"] > start + 10)
        assert stats(roomy)["request_memory_used"] > 0
    wait_for_load(roomy, 0)
    wait_for(lambda: stats(roomy)["request_memory_used"] == 0)
    assert stats(roomy)["tokens_computed"] - start < ENDLESS["max_tokens"]
    assert "Traceback" not in roomy.log


def start_upload(server):
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
    return connection


def test_a_client_may_leave_in_the_middle_of_its_body(roomy):
    start_upload(roomy).close()
    wait_for(lambda: "POST /tokenize 499" in roomy.log)
    assert "Traceback" not in roomy.log


def test_waiting_requests_hold_no_threads_and_block_nobody(roomy):
    alone = post(roomy, SHORT).json()["choices"]
    process = psutil.Process(roomy.process.pid)
    threads = process.num_threads()
    with ExitStack() as stack:
        for count in range(8, 49, 8):
            for _ in range(8):
                stack.enter_context(open_request(roomy.url, ENDLESS))
            wait_for(lambda n=count: (now := stats(roomy))["active"] - now["preparing"] == n)
        assert process.num_threads() <= threads + 16
        assert post(roomy, SHORT).json()["choices"] == alone
    wait_for_load(roomy, 0)


def test_a_stop_lets_requests_finish(long_model):
    body = ENDLESS | {"max_tokens": 600, "stream": True}
    with (
        server_process(long_model, "--shutdown-timeout", 60) as server,
        open_request(server.url, body) as connection,
    ):
        response = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        *_, end, done = events_of(response.read())
        assert (end["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("patience", "signals"), [(0, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)]
)
def test_a_stop_tells_unfinished_requests_why_they_failed(long_model, patience, signals):
    with (
        server_process(long_model, "--shutdown-timeout", patience) as server,
        open_request(server.url, ENDLESS) as plain,
        open_request(server.url, ENDLESS | {"stream": True}) as streamed,
        open_request(server.url, ENDLESS_RESPONSE | {"stream": True}, "/v1/responses") as named,
        start_upload(server),
    ):
        stream, named_stream = streamed.getresponse(), named.getresponse()
        wait_for_load(server, 3)
        for number in signals:
            server.process.send_signal(number)
            wait_for(lambda: "Stopping" in server.log)
        response = plain.getresponse()
        error = json.load(response)
        assert (response.status, error["error"]["code"]) == (503, "shutting_down")
        assert events_of(stream.read())[-1] == error
        events = named_events_of(named_stream.read())
        assert (checked_stream(events)["status"], events[-2]["error"]) == ("failed", error["error"])
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_port_in_use_gets_a_message(server, tiny_model):
    port = str(urlsplit(server.url).port)
    command = [*SERVE, "--model", tiny_model, "--port", port]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert done.stderr == f"logitd: Port {port} is in use. Choose another with --port.\n"


def test_a_fault_fails_its_job_and_a_dead_engine_fails_all(long_model):
    command = [sys.executable, "-m", "tests.http.faulty", "serve"]
    with (
        server_process(long_model, command=command) as server,
        open_request(server.url, ENDLESS) as waiting,
    ):
        wait_for_load(server, 1)
        before = post(server, SHORT).json()["choices"]
        error_of(post(server, {"prompt": [BREAKS_JOB]}), 500)
        assert post(server, SHORT).json()["choices"] == before
        assert httpx.get(f"{server.url}/health").status_code == 200
        wait_for_load(server, 1)

        assert post(server, {"prompt": [BREAKS_ENGINE]}).status_code == 503
        assert waiting.getresponse().status == 503
        error_of(post(server, SHORT), 503)
        for path in "/health", "/ready":
            assert error_of(httpx.get(server.url + path), 503)["code"] == "engine_failed"
        assert "logitd_engine_up 0.0" in httpx.get(f"{server.url}/metrics").text
        assert "ValueError" in server.log
        assert PRIVATE not in server.log
