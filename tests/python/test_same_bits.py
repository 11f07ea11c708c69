"""One text has the same measures through Python, HTTP and a file."""

import asyncio
import json

import httpx
import numpy as np
import pandas as pd
import pytest

import logitd
from tests.serving.helpers import load, refusal
from tests.support.server import running_server
from tests.support.tiny import CORPUS

TEXTS = ["The naïve  keeper 🙂 counted", *CORPUS.strip().split("\n"), "The naïve  keeper slept"]


@pytest.fixture(scope="module")
def url(tiny_model):
    with running_server(tiny_model, "--backend", "cpu", "--threads", 2) as url:
        yield url


def test_a_remote_engine_streams_the_same_text_and_says_what_it_cannot_do(lm, url):
    async def awaited():
        return await remote.aio.perplexity(TEXTS[0]), await remote.aio.tokenize(TEXTS[0])

    with logitd.load(url) as remote:
        streamed = "".join(chunk.choices[0].text for chunk in remote.stream("The", seed=1))
        assert streamed == lm.complete("The", seed=1).choices[0].text
        assert asyncio.run(awaited()) == (lm.perplexity(TEXTS[0]), lm.tokenize(TEXTS[0]))
        for call in remote.score, remote.logprobs, lambda _: remote.vocabulary:
            assert refusal(call, "a").status == 501


def test_http_has_the_bits_of_python(lm, url):
    body = {"prompt": TEXTS[::-1], "add_bos": True, "echo": True, "max_tokens": 0, "logprobs": 3}
    body["measures"] = ["entropy", "variance", "rank"]
    cold, warm = (httpx.post(f"{url}/v1/completions", json=body).json() for _ in range(2))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert warm["choices"] == cold["choices"]
    for text, choice in zip(TEXTS[::-1], cold["choices"], strict=True):
        (item,) = lm.score(text, top_k=3)
        sent = {name: values[1:] for name, values in choice["logprobs"].items()}
        assert sent["tokens"] == item.tokens
        assert sent["text_offset"] == item.offsets.tolist()
        assert sent["token_logprobs"] == item.logprobs.tolist()
        assert [
            list(top.values())[:3] for top in sent["top_logprobs"]
        ] == item.top_logprobs.tolist()
        for name in body["measures"]:
            assert sent[name] == getattr(item, name).tolist()


def test_a_file_has_the_bits_of_python(cli, tiny_model):
    pd.DataFrame({"text": TEXTS}).to_csv("texts.csv", index=False)
    # This cache cannot hold the texts together.
    with load(tiny_model, cache_memory="128KB", max_context=32) as lm:
        scores = lm.score(TEXTS, top_k=2, window=32, stride=20)
        again = lm.score(TEXTS[::-1], top_k=2, window=32, stride=20)[::-1]
    for by in "document", "word", "token":
        expected = scores.to_pandas(by).drop(columns="document")
        assert expected.equals(again.to_pandas(by).drop(columns="document"))
        flags = ["score", "texts.csv", "--by", by, "--window", 32, "--stride", 20]
        flags += ["--top-k", 2] * (by == "token")
        assert cli(*flags, "-o", f"{by}.parquet").status == 0
        lines = pd.DataFrame(map(json.loads, cli(*flags).out.splitlines()))
        for found in pd.read_parquet(f"{by}.parquet"), lines:
            for name, column in expected.items():
                values = np.array(column.tolist())
                assert np.array(found[name].tolist()).tolist() == values.tolist(), (by, name)
