import json
import socket
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import logitd
from logitd._protocol.streams import fold
from tests.support.server import wait_for
from tests.support.wire import HELLO, error_of, events_of

SAMPLED = {"max_tokens": 12, "n": 3, "seed": 5}
COMPLETION = {"prompt": ["The sea", "né 🙂"], "echo": True, "logprobs": 3, **SAMPLED}
CHAT = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **SAMPLED}


@pytest.fixture(scope="module")
def lm(tiny_model):
    with logitd.load(str(tiny_model), threads=1, cache_memory="16MB") as lm:
        yield lm


@pytest.mark.parametrize(
    ("path", "method", "body"),
    [
        ("/v1/completions", "complete", COMPLETION),
        ("/v1/chat/completions", "chat", CHAT),
        ("/v1", "complete", COMPLETION),
        ("/v1", "chat", CHAT | {"prompt": None}),
        ("/v1/loglikelihood", "loglikelihood", {"prompt": "It is", "continuations": [" no", " 1"]}),
    ],
)
def test_http_gives_the_bits_that_python_gives(client, lm, path, method, body):
    reply = client.post(path, json=body).json()
    expected = getattr(lm, method)(**body).model_dump()
    assert reply["choices"] == expected["choices"]
    assert reply["system_fingerprint"] == expected["system_fingerprint"]


@pytest.mark.parametrize("body", [COMPLETION, CHAT, {"prompt": "The", "seed": 1, "logprobs": 1}])
def test_a_stream_adds_up_to_the_plain_reply(client, body):
    response = client.post("/v1", json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, last = events_of(response.content)
    assert last == "[DONE]"
    assert fold(chunks)["choices"] == client.post("/v1", json=body).json()["choices"]


def test_a_huge_reply_comes_in_pieces_and_is_whole(client, lm):
    body = {"prompt": "The", "max_tokens": 1, "n": 6_000, "logprobs": 2, "seed": 3}
    response = client.post("/v1/completions", json=body)
    assert response.headers["transfer-encoding"] == "chunked"
    reply, expected = response.json(), lm.complete(**body).model_dump()
    assert reply["choices"] == expected["choices"]
    assert reply.keys() == expected.keys()


@pytest.mark.parametrize(
    "path",
    [
        "/chat/completions",
        "/v1/chat/completions/",
        "/v1/v1/chat/completions",
        "/v1//chat/completions",
        "/openai/v1/chat/completions",
        "/openai/deployments/mine/chat/completions?api-version=2024-10-21",
    ],
)
def test_a_route_is_served_in_its_usual_spellings(client, path):
    body = {"messages": HELLO, "seed": 1, "max_tokens": 2}
    expected = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert client.post(path, json=body).json()["choices"] == expected


def test_the_other_routes_have_those_spellings_too(client):
    assert client.get("/models").json() == client.get("/v1/models").json()
    assert client.post("/v1/tokenize", json={"prompt": "a"}).json()["count"] == 1
    assert client.post("/v1/", json={"prompt": "a"}).json()["object"] == "text_completion"


def test_tokenize_and_detokenize_are_inverses(client):
    tokens = client.post("/tokenize", json={"prompt": "The sea, né 🙂"}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "The sea, né 🙂"


def test_the_model_card_matches_replies(client):
    reply = client.post("/v1/completions", json={"prompt": "a", "model": "any"}).json()
    (card,) = client.get("/v1/models").json()["data"]
    assert (card["id"], card["system_fingerprint"]) == (reply["model"], reply["system_fingerprint"])
    assert card["max_model_len"] == 512
    assert client.get("/v1/models/any/name").json() == card


def test_health_and_readiness(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/ready").json() == {"status": "ready", "active": 0, "queued": 0}


def metrics(client):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def test_stats_and_metrics_count_the_work(client):
    before, stats = metrics(client), client.get("/v1/stats").json()
    body = {"prompt": list(range(300, 340)), "echo": True, "logprobs": 0, "max_tokens": 0}
    for _ in range(2):
        client.post("/v1/completions", json=body, headers={"X-Session-ID": "s"})
    client.get("/a/path/of/the/clients/choosing")
    after = metrics(client)

    def rise(*key):
        return after[key] - before.get(key, 0)

    computed = client.get("/v1/stats").json()["tokens_computed"] - stats["tokens_computed"]
    assert computed == rise("logitd_tokens_computed_total") in (39, 40)
    assert rise("logitd_tokens_reused_total") in (39, 40)
    assert rise("logitd_http_requests_total", "/v1/completions", "200") == 2
    assert rise("logitd_http_requests_total", "other", "404") == 1
    assert rise("logitd_time_to_first_token_seconds_count") == 2
    assert after["logitd_engine_up",] == 1


@pytest.mark.parametrize(
    "path",
    ["/tokenizer_info", "/docs", "/v2/completions", "/static/none", "/static/%2e%2e/app.py"],
)
def test_an_unknown_route_is_a_404(client, path):
    assert error_of(client.get(path), 404)["code"] == "not_found"


@pytest.mark.parametrize(
    ("method", "path", "advice"),
    [
        ("POST", "/v1/files", "`logitd replay"),
        ("GET", "/v1/files/file-1/content", "`logitd replay"),
        ("DELETE", "/openai/files/file-1", "`logitd replay"),
        ("POST", "/batches/", "`logitd replay"),
        ("POST", "/v1/batches/batch_1/cancel", "`logitd replay"),
        ("POST", "/v1/uploads", "`logitd replay"),
        ("GET", "/v1/vector_stores/vs_1/files", "hosted tools"),
        ("POST", "/v1/responses/input_tokens", "/tokenize"),
        ("POST", "/v1/moderations", "/v1/decisions"),
        ("POST", "/v1/fine_tuning/jobs", "--adapter"),
        ("POST", "/v1/audio/speech", "only text"),
        ("GET", "/v1/profiles", "/openapi.json"),
    ],
)
def test_a_route_of_openais_that_is_missing_says_what_to_use(client, method, path, advice):
    assert advice in error_of(client.request(method, path), 404)["message"]


def test_a_wrong_method_is_a_405(client):
    response = client.get("/v1/completions")
    assert error_of(response, 405)["code"] == "method_not_allowed"
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize(
    "data", [b"", b"{", b"\xff\xfe", b'{"prompt": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000]
)
def test_bad_json_is_a_400(client, data):
    assert error_of(client.post("/v1", content=data), 400)["code"] == "invalid_json"


@pytest.mark.parametrize("data", [b"null", b"[]", b"7", b'"prompt"'])
def test_json_that_is_no_object_is_a_400(client, data):
    assert "object" in error_of(client.post("/v1", content=data), 400)["message"]


def test_a_refused_stream_has_a_real_status(client):
    response = client.post("/v1/completions", json={"prompt": "a", "stream": True, "top_p": 7})
    assert error_of(response, 400)["param"] == "top_p"


def dead_end(after):
    """Transitions that allow `after` tokens and then none."""
    names = ["start", *(f"s{step}" for step in range(after))]
    states = {name: [50 + step] for step, name in enumerate(names[1:])} or {"s0": [50]}
    forbid = dict.fromkeys([*states, "other"])
    weights = {name: forbid | {f"s{step}": 0} for step, name in enumerate(names[:-1])}
    return {"states": states, "weights": weights | {names[-1]: forbid}}


def test_a_failure_before_the_first_chunk_has_a_real_status(client):
    body = {"prompt": "a", "stream": True, "transitions": dead_end(0)}
    error_of(client.post("/v1/completions", json=body), 400)


def test_a_failure_in_mid_stream_is_the_last_event(client):
    body = {"prompt": "a", "transitions": dead_end(5)}
    *chunks, last = events_of(client.post("/v1/completions", json=body | {"stream": True}).content)
    assert fold(chunks)["choices"][0]["text"]
    assert last == client.post("/v1/completions", json=body).json()


@pytest.mark.parametrize("path", ["/", "/static/index.html"])
def test_the_playground_may_load_nothing_from_elsewhere(client, path):
    response = client.get(path)
    assert response.headers["content-type"].startswith("text/html")
    policy = response.headers["content-security-policy"]
    sources = {source for rule in policy.split(";") for source in rule.split()[1:]}
    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'", "data:"}


def test_the_log_holds_nothing_that_a_client_wrote(server, client):
    secret = "hunter2\x1b[31m\nforged"
    start = len(server.log)
    client.post("/v1/completions?key=hunter2", json={"prompt": secret, "user": secret})
    client.post("/v1/completions", json={"prompt": "a", secret: 1})
    client.post("/v1/completions", json={"prompt": "a", "regex": secret + "("})
    client.get("/hunter2%1b%0a", headers={"Authorization": "Bearer hunter2"})
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(json.dumps(secret).encode() + b"\x1b\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    client.request("HUNTER2", "/v1")
    log = wait_for(lambda: "405" in (log := server.log[start:]) and log)
    assert "POST /v1/completions 400 unknown_field" in log
    assert "hunter2" not in log.lower()
    assert log.replace("\n", "").isprintable()
