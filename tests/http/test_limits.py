import base64
import json

import httpx
import pytest

from tests.support.server import running_server
from tests.support.wire import HELLO, error_of


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1", lambda: {"prompt": "the sea " * 3_750_000}, "512"),
        ("/v1", lambda: {"messages": [{"role": "user", "content": "sea " * 7_500_000}]}, "512"),
        ("/v1", lambda: {"prompt": [7] * 1_000_000}, "512"),
        ("/v1", lambda: {"prompt": ["a"] * 65_537}, "--max-prompts"),
        ("/v1", lambda: {"prompt": "a", "n": 1_000_001}, "1000000"),
        ("/v1", lambda: {"prompt": "a", "n": 1_000_000, "max_tokens": 9}, "--max-entries"),
        ("/v1", lambda: {"prompt": "a", "stop": list(map(str, range(65)))}, "64"),
        ("/v1", lambda: {"prompt": "a", "regex": "a" * (2**20 + 1)}, "--max-grammar-size"),
        ("/v1", lambda: {"prompt": "a", "num_beams": 65}, "--max-sampler-rows"),
        (
            "/v1",
            lambda: {"prompt": "a", "sampler_wasm": base64.b64encode(bytes(2**21 + 1)).decode()},
            "--max-sampler-size",
        ),
        ("/v1", lambda: {"messages": HELLO, "user": json.loads("[" * 128 + "]" * 128)}, "128"),
        (
            "/v1/loglikelihood",
            lambda: {"prompt": "a", "continuations": ["b"] * 65_537},
            "--max-prompts",
        ),
    ],
)
def test_input_past_a_limit_is_refused_without_running_the_model(client, path, body, words):
    computed = client.get("/v1/stats").json()["tokens_computed"]
    error = error_of(client.post(path, json=body()), 400)
    assert words in error["message"].replace(",", "")
    assert client.get("/v1/stats").json()["tokens_computed"] == computed


def test_the_default_body_limit(client):
    error = error_of(client.post("/v1", content=b" " * (64 * 2**20 + 1)), 413)
    assert "67,108,864" in error["message"]


def test_the_body_limit_is_exact_with_and_without_a_stated_length(tiny_model):
    body = b'{"prompt": "a"}'.ljust(1000)
    with running_server(tiny_model, "--max-body-size", 1000) as url, httpx.Client() as client:
        for wrap in (bytes, lambda data: iter([data[:600], data[600:]])):
            assert client.post(f"{url}/v1", content=wrap(body)).status_code == 200
            error = error_of(client.post(f"{url}/v1", content=wrap(body + b" ")), 413)
            assert error["code"] == "body_too_large"
