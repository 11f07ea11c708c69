"""The fields that report more of each distribution, on both routes."""

import math

import numpy as np
import pytest

from logitd._backends.readouts import Measures
from logitd._interface.service import Passage, Route
from tests.samplers.support import TEXT, entry, scripted
from tests.serving.helpers import HELLO, ask, read_stream, refusal, serve
from tests.support.reference import reference_logprobs
from tests.support.tiny import EOS, VOCAB_SIZE

PROMPT = [40, 300, 41, 42, 300, 41, 42, 300, 41]
IDS = [9, EOS, 411]
MEASURED = {
    "measures": ["entropy", "variance", "rank"],
    "logprob_token_ids": IDS,
    "return_tokens_as_token_ids": True,
    "return_token_ids": True,
}
ECHO = {"echo": True, "max_tokens": 0}
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "entropy", "variance", "rank")


def complete(service, **body):
    return ask(service, Route.COMPLETIONS, **{"prompt": PROMPT} | body)["choices"]


def order_of(row):
    return np.argsort(-row, kind="stable").tolist()


def moments_of(logprobs):
    logprobs = np.array(logprobs, np.float64)
    mean = np.exp(logprobs) @ logprobs
    return pytest.approx([-mean, np.exp(logprobs) @ (logprobs - mean) ** 2], abs=1e-4)


def test_echoed_measures_agree_with_transformers(service, tiny_model):
    logprobs = complete(service, **MEASURED, **ECHO, logprobs=2)[0]["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in PROMPT]
    assert [logprobs[column][0] for column in COLUMNS[1:]] == [None] * 5
    for at, row in enumerate(reference_logprobs(tiny_model, PROMPT)[:-1], 1):
        order = order_of(row)
        assert [logprobs["entropy"][at], logprobs["variance"][at]] == moments_of(row)
        assert logprobs["rank"][at] == 1 + order.index(PROMPT[at])
        shown = {f"token_id:{token}": row[token] for token in (*order[:2], PROMPT[at], *IDS)}
        assert logprobs["top_logprobs"][at] == pytest.approx(shown, abs=1e-4)


def test_only_the_measures_asked_for_are_added(service):
    plain = complete(service, **ECHO, logprobs=0)[0]["logprobs"]
    ranked = complete(service, **ECHO, measures=["rank"])[0]["logprobs"]
    assert ranked == plain | {"rank": ranked["rank"]}
    alone = complete(service, prompt=[5], **MEASURED, **ECHO, prompt_logprobs=1)[0]
    assert alone["logprobs"]["entropy"] == alone["prompt_logprobs"] == [None]


@pytest.mark.parametrize(
    "how",
    [
        {"temperature": 0},
        {"n": 3, "top_k": 2, "logit_bias": {"7": 3}},
        {"n": 5, "top_k": 2, "aggregate": True},
        {"regex": "the keeper (counted|wrote) [a-z]+"},
        {"use_beam_search": True, "n": 2},
        {"enumerate": True, "regex": "[a-c]{2}", "n": 2},
        {"sampler_wasm": scripted({1: [entry(0, TEXT, b" the sea is calm")]})},
    ],
    ids=["drafted", "forked", "aggregated", "forced", "beam", "enumerated", "program"],
)
def test_a_token_has_the_same_bits_generated_or_echoed(service, how):
    for _ in range(2):  # The second time, it is drafted from the cache.
        choices = complete(service, **MEASURED, **how, logprobs=2, max_tokens=9, seed=1)
    for choice in choices:
        path = PROMPT + choice["token_ids"]
        echoed = complete(service, prompt=path, **MEASURED, **ECHO, logprobs=2)[0]["logprobs"]
        for column in COLUMNS:
            assert choice["logprobs"][column] == echoed[column][len(PROMPT) :]


def test_they_have_the_bits_of_the_scoring_call(service):
    logprobs = complete(service, **MEASURED, **ECHO)[0]["logprobs"]
    passage = Passage(np.array(PROMPT, np.int32), 1)
    (scores,) = service.score([passage], 0, None, Measures()).result()
    for column in MEASURED["measures"]:
        assert logprobs[column][1:] == getattr(scores, column).tolist()


def test_chat_entries_have_the_measures_and_the_ids_in_order_of_rank(service, tiny_model):
    body = {"messages": HELLO, "max_tokens": 4, "seed": 2, "n": 2, "top_logprobs": 150}
    for choice in ask(service, Route.CHAT, **body, **MEASURED)["choices"]:
        path, entries = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
        rows = reference_logprobs(tiny_model, path)[-5:-1]
        for token, shown, row in zip(path[-4:], entries["content"], rows, strict=True):
            assert shown["token"] == f"token_id:{token}"
            assert [shown["entropy"], shown["variance"]] == moments_of(row)
            expected = [
                (f"token_id:{token}", rank, pytest.approx(row[token], abs=1e-4))
                for rank, token in enumerate(order_of(row), 1)
                if rank <= 150 or token in IDS
            ]
            found = [(top["token"], top["rank"], top["logprob"]) for top in shown["top_logprobs"]]
            assert found == expected


def test_processed_measures_are_of_the_distribution_that_was_drawn_from(service):
    body = MEASURED | {"logprobs_mode": "processed", "logprobs": 3, "max_tokens": 3, "seed": 1}
    logprobs = complete(service, **body, top_k=3, temperature=0.5)[0]["logprobs"]
    for at, top in enumerate(logprobs["top_logprobs"]):
        kept = list(top.values())[:3]
        assert [logprobs["entropy"][at], logprobs["variance"][at]] == moments_of(kept)
        assert top[f"token_id:{EOS}"] == -9999
    program = scripted({0: [entry(0, TEXT, b" the sea is calm")]})
    forced = complete(service, **body, sampler_wasm=program)[0]["logprobs"]
    assert forced["entropy"] == forced["variance"] == forced["token_logprobs"] == [0, 0, 0]
    assert [sorted(top.values()) for top in forced["top_logprobs"]] == [[-9999] * 3 + [0]] * 3


@pytest.mark.parametrize("k", [0, 2, 200, -1])
def test_prompt_logprobs_have_vllms_shape(service, tiny_model, k):
    first, second = complete(service, prompt_logprobs=k, n=2, max_tokens=1)
    places = first["prompt_logprobs"]
    assert (places[0], first["logprobs"], second["prompt_logprobs"]) == (None, None, places)
    rows = reference_logprobs(tiny_model, PROMPT)[:-1]
    for own, place, row in zip(PROMPT[1:], places[1:], rows, strict=True):
        order = order_of(row)
        others = [token for token in order[: VOCAB_SIZE if k < 0 else k] if token != own]
        assert list(place) == [str(token) for token in (own, *others)]
        for token in own, *others[-1:]:
            assert place[str(token)] == {
                "logprob": pytest.approx(row[token], abs=1e-4),
                "rank": 1 + order.index(token),
                "decoded_token": service.model.vocabulary.names[token],
            }


def test_echo_and_prompt_logprobs_keep_their_own_k(service):
    for echoed, listed in (1, 30), (30, 1):
        (both,) = complete(service, **ECHO, logprobs=echoed, prompt_logprobs=listed)
        assert both["logprobs"] == complete(service, **ECHO, logprobs=echoed)[0]["logprobs"]
        (alone,) = complete(service, max_tokens=0, prompt_logprobs=listed)
        assert both["prompt_logprobs"] == alone["prompt_logprobs"]


def test_chat_has_its_prompt_logprobs_once_beside_the_choices(service, lm):
    body = {"messages": HELLO, "prompt_logprobs": 1, "max_tokens": 2, "n": 2}
    reply = lm.chat(**body, return_token_ids=True)
    (scored,) = complete(service, prompt=reply.choices[0].prompt_token_ids, prompt_logprobs=1)
    assert reply.model_dump()["prompt_logprobs"] == scored["prompt_logprobs"]
    first, *later = read_stream(service.submit(Route.CHAT, body | {"stream": True}))
    assert first["prompt_logprobs"] == scored["prompt_logprobs"]
    assert "prompt_logprobs" not in f"{later}{reply.choices}"


def test_chat_has_a_logprob_for_each_token_id_with_the_last(service):
    body = {"messages": HELLO, "return_token_ids": True, "logit_bias": {EOS: 6}, "seed": 4}
    (choice,) = ask(service, Route.CHAT, **body)["choices"]
    assert (choice["token_ids"][-1], choice["logprobs"]) == (EOS, None)
    prompt = choice["prompt_token_ids"]
    (scored,) = complete(service, prompt=prompt + choice["token_ids"], **ECHO, logprobs=0)
    assert choice["token_logprobs"] == scored["logprobs"]["token_logprobs"][len(prompt) :]


def test_coverage_is_the_summed_probability_and_duplicates_are_named(lm, encode):
    reply = lm.loglikelihood(prompt="The", continuations=[" sea", " keeper"])
    expected = sum(math.exp(choice.logprob) for choice in reply.choices)
    assert (reply.coverage, reply.warnings) == (pytest.approx(expected), None)
    every = lm.loglikelihood(prompt="The", continuations=[[token] for token in range(VOCAB_SIZE)])
    assert every.coverage == pytest.approx(1)
    twice = lm.loglikelihood(prompt="The", continuations=[" sea", " keeper", encode(" sea")])
    (warning,) = twice.warnings
    assert warning.code == "duplicate_continuations"
    assert "0 and 2" in warning.message


@pytest.mark.parametrize(
    "field",
    [{"prompt_logprobs": VOCAB_SIZE + 1}, {"logprob_token_ids": [2**40]}, {"stop_token_ids": [-1]}],
)
def test_what_the_vocabulary_lacks_is_refused_by_name(lm, field):
    assert [refusal(lm.complete, prompt="a", **field).param] == list(field)


def test_measures_contradict_no_logprobs(lm):
    assert refusal(lm.chat, messages=HELLO, logprobs=False, measures=["rank"]).param == "measures"


def test_each_counts_against_the_limit_on_entries(tiny_model):
    drawn = {"prompt": [5], "ignore_eos": True}
    with serve(tiny_model, max_entries=90) as service:
        complete(service, max_tokens=0, prompt_logprobs=9)
        complete(service, **drawn, max_tokens=15, logprob_token_ids=IDS, measures=["rank"])
        ask(service, Route.CHAT, messages=HELLO, max_tokens=1, n=20, prompt_logprobs=1)
        for route, body in [
            (Route.COMPLETIONS, {"prompt": PROMPT, "max_tokens": 0, "prompt_logprobs": 10}),
            (Route.COMPLETIONS, {"prompt": PROMPT, "max_tokens": 0, "prompt_logprobs": 5, "n": 2}),
            (Route.COMPLETIONS, drawn | MEASURED | {"max_tokens": 13}),
            (Route.COMPLETIONS, drawn | MEASURED),
            (Route.CHAT, {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 9}),
        ]:
            assert refusal(ask, service, route, **body).code == "too_many_entries"
