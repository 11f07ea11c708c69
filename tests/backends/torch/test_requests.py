"""Every kind of request, through the engine, on a model for each way of running the layers."""

import re

import numpy as np
import pytest
import torch

import logitd
from tests.backends.torch.models import WINDOW
from tests.support.reference import reference_logprobs, reference_model
from tests.support.tiny import VOCAB_SIZE

PROMPT = np.random.default_rng(0).integers(3, VOCAB_SIZE, WINDOW + 4).tolist()
IDS = {"prompt": PROMPT, "return_token_ids": True}


@pytest.fixture(scope="module", params=["experts", "convolution-hybrid", "recurrent"])
def folder(request, folder_of):
    return folder_of(request.param)


@pytest.fixture(scope="module")
def lm(folder):
    with logitd.load(folder, backend="torch", threads=1, cache_memory="4MB") as lm:
        yield lm


def assert_logprobs(folder, tokens, found):
    expected = reference_logprobs(folder, tokens)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(found, expected[-len(found) :], atol=1e-3, rtol=0)


def generated_by_transformers(folder, **settings):
    sequences = reference_model(folder).generate(
        torch.tensor([PROMPT]), do_sample=False, **settings
    )
    return sequences[:, len(PROMPT) :].tolist()


def test_echoed_and_generated_entropy_are_those_of_transformers(lm, folder):
    [choice] = lm.complete(**IDS, max_tokens=3, seed=1, echo=True, measures=["entropy"]).choices
    rows = reference_logprobs(folder, PROMPT + choice.token_ids)[:-1]
    expected = -(np.exp(rows) * rows).sum(1)
    np.testing.assert_allclose(choice.logprobs.entropy[1:], expected, atol=1e-3)


def test_greedy_text_is_that_of_transformers(lm, folder):
    [choice] = lm.complete(**IDS, max_tokens=24, temperature=0).choices
    assert [choice.token_ids] == generated_by_transformers(folder, max_new_tokens=24)


def test_each_of_n_choices_has_the_logprobs_of_its_own_history(lm, folder):
    choices = lm.complete(**IDS, max_tokens=8, n=6, seed=1, logprobs=0, ignore_eos=True).choices
    assert len({tuple(choice.token_ids) for choice in choices}) == 6
    for choice in choices:
        assert_logprobs(folder, PROMPT + choice.token_ids, choice.logprobs.token_logprobs)


def test_a_grammar_is_obeyed_and_its_forced_tokens_are_scored(lm, folder):
    pattern = r"(yes|no), said the keeper [0-9]{2}"
    for choice in lm.complete(**IDS, max_tokens=40, n=3, seed=2, regex=pattern, logprobs=0).choices:
        assert re.fullmatch(pattern, choice.text)
        assert_logprobs(folder, PROMPT + choice.token_ids, choice.logprobs.token_logprobs)


def test_beam_search_finds_the_beams_of_transformers(lm, folder):
    choices = lm.complete(**IDS, max_tokens=6, n=3, use_beam_search=True).choices
    expected = generated_by_transformers(
        folder, max_new_tokens=6, num_beams=3, num_return_sequences=3
    )
    assert [choice.token_ids for choice in choices] == expected


def test_scores_survive_eviction(folder):
    tails = np.random.default_rng(1).integers(3, VOCAB_SIZE, (16, 24)).tolist()
    prompts = [PROMPT[: 5 * (number % 4)] + tail for number, tail in enumerate(tails)]
    with logitd.load(folder, backend="torch", threads=1, cache_memory="64KB") as lm:
        for _ in range(2):
            reply = lm.complete(prompt=prompts, echo=True, max_tokens=0, logprobs=2)
            for prompt, choice in zip(prompts, reply.choices, strict=True):
                assert_logprobs(folder, prompt, choice.logprobs.token_logprobs[1:])
    # Had nothing been evicted, the second pass would have come from the cache.
    assert reply.usage.prompt_tokens_details.cached_tokens < reply.usage.prompt_tokens - 100
