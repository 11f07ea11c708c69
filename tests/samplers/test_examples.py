"""The example programs. The beam search is tested beside the built-in one."""

import itertools
import re
import runpy

import numpy as np
import pytest

from logitd._interface.service import Route
from logitd._samplers.wasm.sandbox import watch_steps
from tests.samplers.support import (
    PROMPT,
    complete,
    failure,
    ids,
    load,
    service,
    unscored,
)
from tests.support.samplers import EXAMPLES, example

PHRASE = "the sea"


@pytest.fixture(scope="module")
def tempted(tokenizer):
    """A request that often writes the phrase, in many spellings."""
    pieces = ["the", "he", "t", "T", " sea", " s", "ea", "e", "a", " the"]
    bias = {str(int(token)): 30 for text in pieces for token in tokenizer.encode_fragment(text)}
    return {"prompt": PROMPT, "logit_bias": bias, "temperature": 2, "max_tokens": 100}


def banning(phrase):
    return {"sampler_wasm": example("ban_phrase"), "sampler_args": phrase}


def test_banned_tokens_are_never_drawn(lm):
    (banned,) = ids(complete(lm, temperature=0))
    program = {"sampler_wasm": example("ban_tokens"), "sampler_args": str(banned)}
    reply = complete(lm, **program, n=8, top_k=2)
    assert not set(banned) & set(itertools.chain(*ids(reply)))
    assert ids(reply) == ids(complete(lm, n=8, top_k=2, logit_bias=dict.fromkeys(banned, -100)))


@pytest.mark.parametrize(("args", "cause"), [("7 x", "only numbers"), ("420", "vocabulary")])
def test_a_program_can_refuse_its_arguments(lm, args, cause):
    assert cause in failure(lm, sampler_wasm=example("ban_tokens"), sampler_args=args)


def test_a_banned_phrase_is_in_none_of_100_samples(lm, tempted):
    def count(**program):
        replies = [complete(lm, **tempted, **program, n=50, seed=seed) for seed in (1, 2)]
        texts = [choice.text.lower() for reply in replies for choice in reply.choices]
        assert len(texts) == 100
        return sum(PHRASE in text for text in texts)

    assert count() > 50
    assert count(**banning(PHRASE)) == 0


def test_backtracking_recomputes_no_kept_token(tiny_model, tokenizer, tempted):
    steps = []
    with service(tiny_model) as served, watch_steps(steps.append):
        served.submit(Route.COMPLETIONS, tempted | banning(PHRASE) | {"seed": 1, "n": 3}).result()
        computed = served.stats()["tokens_computed"]
    assert sum(entry.back for step in steps for entry in step.plan.entries) > 5
    paths = {tuple(row.tokens) for step in steps for row in step.rows if not row.ended}
    assert computed == len(tokenizer.encode(PROMPT)) + len(paths - {()})


@pytest.mark.parametrize("phrase", [PHRASE, "ae", "e"])
def test_backtracking_is_the_same_streamed_and_in_a_cache_that_evicts(
    lm, tiny_model, tempted, phrase
):
    body = tempted | banning(phrase) | {"max_tokens": 50, "logprobs": 1}
    for n in (1, 6):
        expected = complete(lm, **body, n=n)
        assert unscored(complete(lm, **body, n=n, stream=True)) == unscored(expected)
    assert expected.sampler_logs
    with load(tiny_model, cache_memory="70KB") as cramped:
        assert complete(cramped, **body, n=6).choices == expected.choices


def test_backtracking_keeps_to_a_grammar(lm):
    reply = complete(lm, **banning("ab"), regex="[abc]{12}", n=10, max_tokens=20)
    assert reply.sampler_logs
    for choice in reply.choices:
        assert re.fullmatch("[abc]{12}", choice.text)
        assert "ab" not in choice.text


@pytest.mark.parametrize("phrase", [PHRASE, "EA", "aa"])
@pytest.mark.parametrize(
    "fields", [{"n": 6}, {"stream": True}, {"n": 2, "regex": "[a-z ]+", "prompt": ["a", "b"]}]
)
def test_backtracking_in_python_gives_the_tokens_of_its_wasm_twin(lm, tempted, phrase, fields):
    program = runpy.run_path(str(EXAMPLES / "ban_phrase.py"))["BanPhrase"](phrase)
    body = tempted | {"logprobs": 1} | fields
    reply, twin = complete(lm, **body, sampler=program), complete(lm, **body, **banning(phrase))
    assert "back" in str(twin.sampler_logs)
    assert (reply.choices, reply.sampler_logs) == (twin.choices, twin.sampler_logs)


def test_eta_sampling_cuts_what_numpy_does(lm):
    def eta(_, logprobs):
        weights = np.exp(logprobs.astype(float))
        shares = weights / weights.sum()
        entropy = -sum(share * np.log(share) for share in shares if share)
        return np.where(shares < min(0.5, 0.5**0.5 * np.exp(-entropy)), -np.inf, logprobs)

    body = {"n": 6, "logit_bias": {40: 3}, "logprobs": 1, "logprobs_mode": "processed"}
    reply = complete(lm, **body, sampler_wasm=example("eta_sampling"), sampler_args="0.5")
    assert unscored(reply) == unscored(complete(lm, **body, sampler=eta))
    assert ids(reply) != ids(complete(lm, **body))


def test_the_transition_table_equals_the_transitions_field(lm, tokenizer):
    def tokens_like(pattern):
        return [t for t, text in enumerate(tokenizer.token_bytes) if re.match(pattern, text)]

    states = {"letter": tokens_like(rb" ?[a-zA-Z]"), "digit": tokens_like(rb" ?[0-9]")}
    table = [[None, 2.5, -1.25], [0, None, 0], [1, 3, None], [None, 0, None]]
    names = ["letter", "digit", "other"]
    weights = {
        name: dict(zip(names, row, strict=True))
        for name, row in zip([*names, "start"], table, strict=True)
    }
    body = {"n": 6, "max_tokens": 12, "logprobs": 3, "logprobs_mode": "processed"}
    program = {
        "sampler_wasm": example("transitions"),
        "sampler_args": str(table).replace("None", "-inf"),
    }
    expected = complete(lm, **body, transitions={"states": states, "weights": weights})
    assert unscored(complete(lm, **body, **program)) == unscored(expected)
