import functools

import httpx
import pytest

import logitd
from logitd._interface.options import Options
from logitd._interface.service import Route
from logitd._opening import open_service
from logitd._protocol.errors import RequestError
from logitd._protocol.streams import fold
from tests.lora.support import write_adapter
from tests.support.server import running_server, wait_for
from tests.support.tiny import CORPUS, write_byte_level_tokenizer, write_llama
from tests.support.wire import ENDLESS, HELLO, error_of, events_of, open_request

SAMPLED = {"seed": 3, "n": 2, "max_tokens": 10}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long-llama"), max_position_embeddings=200_000)


@pytest.fixture(scope="module")
def engine(model):
    with running_server(model) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def front(engine):
    with running_server(engine.base_url) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


def lasting(reply):
    return {name: reply[name] for name in reply if name not in ("id", "created", "usage")}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1", {"prompt": [[5, 6, 7], [5, 9]], "echo": True, "logprobs": 2, "max_tokens": 0}),
        ("/v1", {"prompt": "The", "regex": "[a-z]{3}", "aggregate": True, **SAMPLED}),
        ("/v1", {"messages": HELLO, "top_logprobs": 2, **SAMPLED}),
        ("/v1", {"messages": HELLO, "prompt_logprobs": 1, "measures": ["entropy"], **SAMPLED}),
        ("/v1", {"prompt": "The", "min_tokens": 2, "stop_token_ids": [*range(200)], **SAMPLED}),
        ("/v1", {"prompt": "The", "max_tokens": 1_000_000}),
        ("/v1/loglikelihood", {"messages": HELLO, "continuations": ["0", "1"], "add_eos": True}),
        ("/v1", {"messages": HELLO, "add_generation_prompt": False, "raw": True, **SAMPLED}),
        ("/v1/words", {"text": "The calm sea."}),
        ("/tokenize", {"messages": HELLO}),
        ("/tokenize", {"messages": [HELLO[0] | {"content": "<|im_end|>"}], "parse_special": True}),
        ("/detokenize", {"tokens": [300, 301]}),
    ],
)
def test_replies_and_refusals_are_the_engines_own(engine, front, path, body):
    direct, forwarded = engine.post(path, json=body), front.post(path, json=body)
    assert forwarded.status_code == direct.status_code
    assert lasting(forwarded.json()) == lasting(direct.json())


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_is_relayed(engine, front, include_usage):
    body = {"messages": HELLO, "top_logprobs": 1, **SAMPLED}
    stream = {"stream": True, "stream_options": {"include_usage": include_usage}}
    *chunks, done = events_of(front.post("/v1", json=body | stream).content)
    assert done == "[DONE]"
    assert lasting(fold(chunks)) == lasting(engine.post("/v1", json=body).json())
    assert bool(chunks[-1].get("usage")) == include_usage


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_stops_the_engines_work_too(engine, front, stream):
    start = engine.get("/v1/stats").json()["tokens_computed"]
    with open_request(str(front.base_url), ENDLESS | {"stream": stream}):
        wait_for(lambda: engine.get("/ready").json()["active"] == 1)
    wait_for(lambda: engine.get("/ready").json()["active"] == 0)
    assert engine.get("/v1/stats").json()["tokens_computed"] - start < ENDLESS["max_tokens"]


def test_the_engine_keeps_salts_apart(front):
    def cached(salt):
        reply = front.post("/v1", json={"prompt": [9] * 20, "max_tokens": 1, "cache_salt": salt})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, other, again = map(cached, "aba")
    assert first == other == 0 < again


def test_windows_start_with_bos_and_an_unknown_adapter_is_a_404(tmp_path):
    tokenizer = functools.partial(write_byte_level_tokenizer, adds_bos=True)
    base = write_llama(tmp_path / "base", write_tokenizer=tokenizer)
    adapter = write_adapter(tmp_path / "adapter", base)
    with logitd.load(str(base), threads=1, cache_memory="16MB") as lm:
        expected = lm.perplexity(CORPUS[:200], 8)
    with running_server(base, "--adapter", f"tuned={adapter}") as url, logitd.load(url) as lm:
        assert lm.perplexity(CORPUS[:200], 8) == expected
        assert lm.complete(prompt="a", model="tuned").model == "tuned"
        for call in lm.complete, lm.tokenize:
            with pytest.raises(RequestError, match="tuned") as caught:
                call(prompt="a", model="tunde")
            assert (caught.value.status, caught.value.code) == (404, "model_not_found")
        assert error_of(httpx.get(f"{url}/v1/models/tunde"), 404)["message"] == caught.value.message


def test_a_sampler_program_is_a_501(front):
    body = {"prompt": "a", "sampler_wasm": "AGFzbQEAAAA="}
    assert error_of(front.post("/v1", json=body), 501)["code"] == "unsupported"


def test_perplexity_has_the_local_bits(engine, model):
    text = "The lighthouse keeper counted the ships, né 🙂, that passed in the night."
    cases = [(text, None), (text, 2), ("<|endoftext|>a", None), ("<|im_end|>a", 2), ("a a", "a")]
    found = []
    for source in model, engine.base_url:
        with logitd.load(str(source), threads=1, cache_memory="16MB") as lm:
            found.append([lm.perplexity(text, 8, 5, prefix_token=token) for text, token in cases])
    assert found[0] == found[1]
    with pytest.raises(RequestError, match="closed"):
        lm.complete(prompt="a")


@pytest.mark.parametrize("stream", [False, True])
def test_llm_server_scores_a_completion_alike_on_either_engine(model, engine, stream):
    body = {"prompt": [5, 6, 7], "max_tokens": 9, "stream": stream}
    replies = []
    for name in str(engine.base_url), str(model):
        options = Options(model=name, score_completions=True, cache_memory=16 << 20)
        with open_service(options) as service:
            replies.append(service.submit(Route.COMPLETIONS, body).result())
    remote, local = replies
    assert remote["choices"] == local["choices"]
    assert (remote["choices"][0]["finish_reason"], remote["usage"]["completion_tokens"]) == (
        "stop",
        0,
    )
