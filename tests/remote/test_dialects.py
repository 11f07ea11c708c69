"""llama.cpp and vLLM, as mocks that follow their sources."""

import json

import pytest

import logitd
from logitd import RequestError
from tests.remote.mock import Answer, completion, listing

LLAMA_CPP_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
}
VLLM_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
VLLM_DEFAULTS |= {"min_p": 0.1, "presence_penalty": 1.5, "frequency_penalty": 0.5}


def telling_its_settings(defaults):
    def answer(body):
        settings = {name: body.get(name, value) for name, value in defaults.items()}
        return Answer(completion({"text": json.dumps(settings)}))

    return answer


def settings_of(lm, **fields):
    reply = lm.complete(prompt="a", **fields)
    assert reply.warnings is None
    return json.loads(reply.choices[0].text)


def test_llama_cpp_samples_with_our_defaults_and_fields(engine, llama_cpp):
    engine.answer = telling_its_settings(LLAMA_CPP_DEFAULTS)
    ours = dict(zip(LLAMA_CPP_DEFAULTS, [1, 0, 1, 0, 1, 4096], strict=True))
    assert settings_of(llama_cpp) == settings_of(llama_cpp, top_k=-1) == ours
    given = settings_of(llama_cpp, top_k=3, min_p=0.2, repetition_penalty=1.5, seed=-1)
    assert given == ours | {"top_k": 3, "min_p": 0.2, "repeat_penalty": 1.5}
    assert 0 <= engine.received[-1]["seed"] < 2**32 - 1, "it reads those bits as a fresh seed"
    (warning,) = llama_cpp.complete(prompt="a", presence_penalty=1).warnings
    assert "counts the prompt's tokens" in warning.message


@pytest.mark.parametrize("stream", [False, True])
def test_the_token_that_llama_cpp_gives_for_a_length_of_0_is_not_passed_on(llama_cpp, stream):
    with pytest.raises(RequestError) as caught:
        list((llama_cpp.stream if stream else llama_cpp.complete)("a", max_tokens=0))
    assert (caught.value.status, caught.value.param) == (501, "max_tokens")


def test_vllm_does_not_fall_back_on_the_models_own_settings(engine, vllm):
    engine.answer = telling_its_settings(VLLM_DEFAULTS)
    assert settings_of(vllm) == dict(zip(VLLM_DEFAULTS, [1, -1, 1, 1, 0, 0, 0], strict=True))
    (warning,) = vllm.complete(prompt="a", temperature=0.5, top_p=0.9).warnings
    assert "`temperature` before `top_p`" in warning.message


def test_every_seed_is_one_to_vllm(engine, vllm):
    """It reads -1 as none, and refuses what 64 signed bits cannot hold."""
    for seed in -1, -1, 2**64 - 1, 7:
        vllm.complete(prompt="a", seed=seed)
    first, again, huge, plain = (body["seed"] for body in engine.received)
    assert 0 <= first == again < 2**63
    assert 0 <= huge < 2**63
    assert plain == 7


def test_llama_cpp_gives_logprobs_without_alternatives(llama_cpp):
    logprobs = llama_cpp.complete(prompt="a", logprobs=0).choices[0].logprobs
    assert (logprobs.token_logprobs, logprobs.top_logprobs) == ([-1.5], [{" sea": -1.5}])


def scoring(body, extra=(), hidden=0):
    """Each word is a token, whose logprob is minus its length. One more is generated and counted.

    vLLM does not show that one. Another engine may, and may also count a BOS that it hides.
    """
    choices, total = [], 0
    for prompt in body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]:
        tokens = prompt.replace(" ", "| ").split("|") if isinstance(prompt, str) else ["x"] * 2
        total += len(tokens) + hidden
        tokens += extra
        values = [None, *(-float(len(token.strip())) for token in tokens[1:])]
        tops = [None] + [{" no": -2.0}] * len(tokens[1:])
        logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
        choice = {"text": "".join(tokens), "logprobs": logprobs, "finish_reason": "stop"}
        choices += [choice] * body.get("n", 1)
    made = len(choices)
    usage = {"prompt_tokens": total, "completion_tokens": made, "total_tokens": total + made}
    return Answer(completion(*choices, usage=usage))


SCORE = {"echo": True, "logprobs": 1, "max_tokens": 0}


def test_vllm_scores_although_it_counts_a_token_that_it_does_not_show(engine, vllm):
    engine.answer = scoring
    reply = vllm.complete(prompt=["It is calm", "a sea"], n=2, **SCORE)
    values = [choice.logprobs.token_logprobs for choice in reply.choices]
    assert values == [[None, -2, -4]] * 2 + [[None, -3]] * 2
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (0, 5)
    assert {choice.finish_reason for choice in reply.choices} == {"length"}
    assert vllm.complete(prompt=[[7, 8]], **SCORE).choices[0].logprobs.token_logprobs == [None, -1]
    ranked = vllm.loglikelihood(prompt="It is", continuations=[" no", " not so"])
    assert [choice.logprob for choice in ranked.choices] == [-2, -5]


@pytest.mark.parametrize("prompt", ["It is", [7, 8]])
def test_a_token_that_is_shown_does_not_pass_for_a_hidden_bos(engine, vllm, prompt):
    engine.answer = lambda body: scoring(body, extra=[" so"], hidden=1)
    with pytest.raises(RequestError) as caught:
        vllm.complete(prompt=[prompt], **SCORE)
    assert (caught.value.status, caught.value.param) == (501, "max_tokens")


def test_vllm_gets_the_salt_and_others_refuse_it(engine, llama_cpp, vllm):
    engine.answer = scoring
    for call, fields in ("complete", {}), ("loglikelihood", {"continuations": [" no"]}):
        with pytest.raises(RequestError) as caught:
            getattr(llama_cpp, call)(prompt="It is", cache_salt="s", **fields)
        assert (caught.value.status, caught.value.param) == (501, "cache_salt")
        getattr(vllm, call)(prompt="It is", cache_salt="s", **fields)
    assert [body["cache_salt"] for body in engine.received] == ["s", "s"]


def test_vllms_base_does_not_answer_for_an_adapter_that_it_lacks(engine):
    cards = [{"id": "base", "owned_by": "vllm"}, {"id": "first", "parent": "base"}]
    engine.models = lambda: Answer({"data": cards})
    with logitd.load(engine.url) as lm:
        with pytest.raises(RequestError, match="first") as caught:
            lm.complete(prompt="a", model="later")
        assert caught.value.status == 404
        cards.append({"id": "later", "parent": "base"})
        lm.complete(prompt="a", model="later")
        lm.complete(prompt="a")
    assert [body["model"] for body in engine.received] == ["later", "base"]


@pytest.mark.parametrize("owner", ["vllm", "llamacpp", "logitd"])
def test_a_text_is_not_scored_after_a_guessed_prefix(engine, owner):
    engine.models = listing(owner=owner)
    with logitd.load(engine.url) as lm, pytest.raises(RequestError) as caught:
        lm.perplexity("The sea")
    assert (caught.value.status, engine.received) == (501, [])


def test_vllm_is_sent_its_own_fields_and_must_answer_them(engine, vllm):
    fields = {"prompt_logprobs": 0, "min_tokens": 2, "stop_token_ids": [7]}
    places = [None, {"9": {"logprob": -1.5, "rank": 3, "decoded_token": " sea"}}]
    engine.answer = lambda body: Answer(completion({"text": "", "prompt_logprobs": places}))
    assert vllm.complete(prompt="a", **fields).choices[0].prompt_logprobs[1]["9"].rank == 3
    assert fields.items() <= engine.received[-1].items()

    engine.answer = lambda body: Answer(completion({"text": "", "prompt_logprobs": None}))
    for refused in {"prompt_logprobs": 1}, {"logprob_token_ids": [1]}:
        with pytest.raises(RequestError) as caught:
            vllm.complete(prompt="a", **refused)
        assert (caught.value.status, caught.value.param) == (501, *refused)
