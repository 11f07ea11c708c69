"""A real mixture of experts."""

from pathlib import Path

import numpy as np
import pytest

import logitd
from tests.support.reference import GRANITE, reference_logprobs, reference_model
from tests.support.tiny import CORPUS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_granite_agrees_with_transformers_and_chats():
    text = CORPUS + " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    with logitd.load(GRANITE, backend="cpu", cache_memory="256MB") as lm:
        question = {"role": "user", "content": "What is the capital of France? Answer briefly."}
        answer = lm.chat(messages=[question], temperature=0, max_tokens=20).choices[0]
        body = {"echo": True, "max_tokens": 0, "return_token_ids": True}
        ids = lm.complete(prompt=text[:7000], **body).choices[0].prompt_token_ids[:1024]
        ours = lm.complete(prompt=ids, logprobs=0, **body).choices[0].logprobs.token_logprobs[1:]
    assert "Paris" in answer.message.content
    assert answer.finish_reason == "stop"

    theirs = reference_logprobs(GRANITE, ids)[np.arange(1023), ids[1:]]
    reference_model.cache_clear()
    assert np.abs(ours - theirs).max() < 2e-3
