"""`min_tokens` and `stop_token_ids`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._interface.service import Route
from logitd._protocol.streams import fold
from tests.samplers.support import TOKENS, entry, scripted
from tests.serving.helpers import HELLO, ask, load, read_stream, refusal
from tests.support.reference import reference_model
from tests.support.tiny import EOS

DRAWN = {"prompt": [40, 41, 42], "max_tokens": 12, "seed": 3, "return_token_ids": True}


@pytest.mark.parametrize("how", [{"temperature": 0}, {"n": 3}, {"num_beams": 3}])
@pytest.mark.parametrize("end", [EOS, 300])
def test_a_wanted_ending_waits_for_min_tokens(lm, how, end):
    body = DRAWN | how | {"logit_bias": {end: 50}, "stop_token_ids": [300]}
    assert lm.complete(**body).choices[0].token_ids == [end]
    for choice in lm.complete(**body, min_tokens=4).choices:
        assert (choice.token_ids.index(end), len(choice.token_ids)) == (4, 5)
        assert (choice.finish_reason, choice.stop_reason) == ("stop", None if end == EOS else end)


def test_greedy_output_is_that_of_transformers(lm, tiny_model):
    import torch

    free = lm.complete(**DRAWN, temperature=0).choices[0].token_ids
    ends = [free[1], *range(0, 420, 5)]
    (choice,) = lm.complete(**DRAWN, temperature=0, min_tokens=5, stop_token_ids=ends).choices
    expected = reference_model(tiny_model).generate(
        torch.tensor([DRAWN["prompt"]]),
        max_new_tokens=12,
        min_new_tokens=5,
        eos_token_id=[EOS, *ends],
        pad_token_id=0,
    )
    assert choice.token_ids == expected[0, 3:].tolist() != free[: len(choice.token_ids)]


def test_a_stop_token_adds_no_text_and_outlasts_ignore_eos(lm):
    body = DRAWN | {"ignore_eos": True, "logprobs": 0}
    tokens = lm.complete(**body).choices[0].token_ids
    (before,) = lm.complete(**body | {"max_tokens": 5}).choices
    (stopped,) = lm.complete(**body, stop_token_ids=[tokens[5]]).choices
    assert (stopped.text, stopped.token_ids) == (before.text, tokens[:6])
    assert stopped.logprobs.token_logprobs[:5] == before.logprobs.token_logprobs
    (bare,) = lm.complete(prompt=DRAWN["prompt"], seed=3, stop_token_ids=[tokens[5]]).choices
    assert (bare.text, bare.stop_reason) == (before.text, tokens[5])


def test_in_chat_it_has_an_id_and_a_logprob_but_no_entry(service):
    body = {"messages": HELLO, "logprobs": True, "return_token_ids": True, "seed": 1}
    (choice,) = ask(service, Route.CHAT, **body, min_tokens=3, stop_token_ids=[*range(300)])[
        "choices"
    ]
    entries = choice["logprobs"]["content"]
    assert choice["stop_reason"] == choice["token_ids"][-1]
    assert choice["token_logprobs"][:-1] == [each["logprob"] for each in entries]
    data = bytes(byte for each in entries for byte in each["bytes"])
    assert data.decode() == choice["message"]["content"]


@given(
    seed=st.integers(0, 1000),
    least=st.integers(0, 12),
    stops=st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_string_counts_if_it_ends_after_min_tokens(service, encode, seed, least, stops):
    bias = {encode(letter)[0]: 50 for letter in "ab"}
    body = DRAWN | {"logit_bias": bias, "seed": seed, "temperature": 2}
    text = ask(service, Route.COMPLETIONS, **body)["choices"][0]["text"]
    cuts = [
        (end, end - len(stop))
        for end in range(least + 1, len(text) + 1)
        for stop in stops
        if text[:end].endswith(stop)
    ]
    body |= {"stop": stops, "min_tokens": least}
    (choice,) = ask(service, Route.COMPLETIONS, **body)["choices"]
    assert choice["text"] == (text[: min(cuts)[1]] if cuts else text)
    chunks = read_stream(service.submit(Route.COMPLETIONS, body | {"stream": True}))
    assert fold(chunks)["choices"] == [choice]


def test_the_content_filter_does_not_wait(tiny_model, tmp_path):
    (tmp_path / "phrases").write_text("keeper")
    with load(tiny_model, content_filter=tmp_path / "phrases") as lm:
        (choice,) = lm.complete(**DRAWN, regex="the keeper wrote .*", min_tokens=12).choices
    assert (choice.text, choice.finish_reason) == ("the ", "content_filter")


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"particles": 9}])
def test_a_grammar_that_allows_no_more_ends_it_with_a_warning(service, how):
    body = DRAWN | how | {"min_tokens": 4, "n": 3}
    (warning,) = ask(service, Route.COMPLETIONS, **body, regex="[a-c]{3}")["warnings"]
    assert warning["code"] == "below_min_tokens"
    assert "warnings" not in ask(service, Route.COMPLETIONS, **body, regex="[X-Z]{4}")


def test_a_program_cannot_end_early(lm):
    program = scripted({1: [entry(0, TOKENS, [EOS])]})
    assert lm.complete(**DRAWN, sampler_wasm=program, min_tokens=1).choices[0].token_ids[1] == EOS
    error = refusal(lm.complete, **DRAWN, sampler_wasm=program, min_tokens=2)
    assert "before `min_tokens`" in error.message


def test_a_minimum_that_cannot_be_met_is_refused(lm):
    for lengths in {"min_tokens": 17}, {"min_tokens": 3, "max_tokens": 2}:
        assert refusal(lm.complete, prompt="a", **lengths).param == "min_tokens"
    error = refusal(lm.complete, prompt=[5] * 510, min_tokens=4)
    assert (error.param, error.code) == ("min_tokens", "context_length_exceeded")
