import json
import os

import httpx
import jsonschema
import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode

from tests.support.server import server_process
from tests.support.wire import HELLO

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 12))
GOOD_BODIES = {
    "/v1/completions": {"prompt": "The sea", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 2},
    "/v1/loglikelihood": {"messages": HELLO, "continuations": ["0", "1"]},
    "/v1/words": {"text": "The sea"},
    "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v1/hidden_states": {"input": "a"},
    "/v1/classify": {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
}
NEEDS_ANOTHER_HEAD = "/v1/classify", "/v1/embeddings"
GETS = ["/v1/models", "/v1/models/{model}", "/v1/stats", "/health", "/ready", "/metrics"]
CHECKS = [
    schemathesis.checks.not_a_server_error,
    schemathesis.checks.status_code_conformance,
    schemathesis.checks.content_type_conformance,
    schemathesis.checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def server(tiny_model):
    """Its limit keeps a random `n` quick."""
    with server_process(tiny_model, "--max-entries", 5000) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def description(client):
    return client.get("/openapi.json").json()


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_it_is_valid_and_lists_every_route(api, description):
    api.validate()
    assert sorted(description["paths"]) == sorted(["/v1", *GOOD_BODIES, *GETS])


@pytest.mark.parametrize(
    ("body", "valid"),
    [
        ({"prompt": [[1, 2], [3]], "stop": "a", "temperature": None, "n": None}, True),
        ({"messages": HELLO, "stream_options": {"include_usage": None}}, True),
        ({"prompt": "a", "top_p": 7}, False),
        ({"prompt": "a", "temprature": 1}, False),
        ({"messages": []}, False),
        ({"prompt": None}, False),
    ],
)
def test_it_agrees_with_the_server_on_what_is_valid(client, description, body, valid):
    schema = description["paths"]["/v1"]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(description | schema["schema"])
    assert validator.is_valid(body) == valid
    assert client.post("/v1", json=body | {"max_tokens": 1}).status_code == (200 if valid else 400)


@pytest.mark.parametrize("mode", list(GenerationMode))
@pytest.mark.parametrize("path", GOOD_BODIES)
def test_schemathesis_finds_no_fault(server, api, client, path, mode):
    operation, statuses = api[path]["POST"], set()

    @settings(max_examples=EXAMPLES)
    @given(operation.as_strategy(generation_mode=mode))
    def fuzz(case):
        case.call_and_validate(checks=CHECKS)
        # A whole random body seldom gets past validation. One random field in a good body does.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            response = client.post(path, content=json.dumps(GOOD_BODIES[path] | {name: value}))
            assert operation.is_valid_response(response), response.text
            statuses.add(response.status_code)

    fuzz()
    assert statuses <= {200, 400}
    assert 200 in statuses or mode is GenerationMode.NEGATIVE or path in NEEDS_ANOTHER_HEAD
    assert "Traceback" not in server.log


@pytest.mark.parametrize("path", GETS)
def test_get_routes_match_their_description(api, path):
    case = api[path]["GET"].Case(path_parameters={"model": "any"} if "{" in path else None)
    response = case.call_and_validate(checks=CHECKS)
    assert response.status_code == 200
