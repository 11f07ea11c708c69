"""Grammars, tools and transitions in whole requests, on a tiny model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from logitd._grammar import metered
from logitd._interface.service import Route
from logitd._protocol.streams import fold
from tests.grammar.test_constraints import PERSON
from tests.serving.helpers import ask, load, read_stream, refusal, serve
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import EOS, write_llama
from tests.text.templates import CLOCK, QUESTION, WEATHER

PROMPT = "The keeper wrote:"
FORCED_TOOL = {
    "tools": [WEATHER],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
}


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    """Tool definitions take many tokens of a tiny vocabulary."""
    return write_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def lm(roomy_model):
    with load(roomy_model) as lm:
        yield lm


def bias(tokenizer, amount, *texts):
    return {str(tokenizer.token_bytes.index(text.encode())): amount for text in texts}


def finished_texts(lm, **body):
    reply = lm.complete(**{"prompt": PROMPT, "seed": 1, "max_tokens": 200} | body)
    return [choice.text for choice in reply.choices if choice.finish_reason == "stop"]


@pytest.mark.parametrize(
    "field",
    [
        {"regex": "yes|no"},
        {"grammar": 'root ::= "yes" | "no"'},
        {"grammar": 'start: "yes" | "no"'},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"regex": "yes|no"}},
    ],
    ids=str,
)
def test_each_field_works_on_both_endpoints(lm, field):
    assert set(finished_texts(lm, n=200, **field)) == {"yes", "no"}
    reply = lm.chat(messages=[QUESTION], n=200, seed=1, **field)
    assert {choice.message.content for choice in reply.choices} == {"yes", "no"}


def test_gbnf_is_not_lexed_greedily(lm, tokenizer):
    texts = finished_texts(lm, n=200, grammar='root ::= ("a" | "ab") "bc"')
    assert set(texts) == {"abc", "abbc"}
    favoured = bias(tokenizer, 30, "a", "b", "!")
    grammar = 'root ::= w "a" "!"\nw ::= [a-z]+'
    texts = finished_texts(lm, n=500, max_tokens=5, grammar=grammar, logit_bias=favoured)
    assert "bba!" in texts
    assert all(re.fullmatch("[a-z]+a!", text) for text in texts)


def test_an_object_closes_though_newlines_are_favoured(lm, tokenizer):
    texts = finished_texts(
        lm, n=4, max_tokens=1000, json_schema=PERSON, logit_bias=bias(tokenizer, 100, "\n")
    )
    assert len(texts) == 4
    for text in texts:
        assert "\n" in text
        jsonschema.validate(json.loads(text), PERSON)


def test_a_required_key_is_present_and_multiples_are_enforced(lm, tokenizer):
    closing = bias(tokenizer, 8, '"', "}", "]")
    schema = {"type": "object", "required": ["a"]}
    objects = finished_texts(lm, n=10, json_schema=schema, logit_bias=closing)
    assert {"a" in json.loads(text) for text in objects} == {True}
    numbers = finished_texts(lm, n=20, json_schema={"type": "integer", "multipleOf": 7})
    assert {json.loads(text) % 7 for text in numbers} == {0}


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "pattern": "[a-"}}, "pattern"),
        ({"guided_json": {"type": "object"}}, "guided_json"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "regex"),
        ({"transitions": {"states": {}, "weights": {"start": {"other": None}}}}, "left to draw"),
    ],
    ids=str,
)
def test_refusals_name_the_cause(lm, body, name):
    error = refusal(lm.complete, prompt=PROMPT, **body)
    assert error.status == 400
    assert name in error.message


def test_processed_alternatives_are_only_those_allowed(lm):
    reply = lm.chat(
        messages=[QUESTION],
        json_schema={"enum": [0, 1]},
        logprobs=True,
        top_logprobs=10,
        logprobs_mode="processed",
    )
    alternatives = reply.choices[0].logprobs.content[0].top_logprobs
    assert {each.token for each in alternatives} == {"0", "1"}
    assert np.exp([each.logprob for each in alternatives]).sum() == pytest.approx(1)


def test_a_finished_grammar_ends_the_choice_even_under_ignore_eos(lm):
    body = {"regex": "a{2,3}", "ignore_eos": True, "logit_bias": {str(EOS): 1}}
    assert finished_texts(lm, n=5, **body) == ["aaa"] * 5


def test_forced_text_has_the_logprobs_that_scoring_gives(lm, tokenizer):
    text = " the ships that passed in the night"
    body = {"prompt": PROMPT, "logprobs": 0, "max_tokens": 50}
    forced = lm.complete(structured_outputs={"choice": [text]}, **body).choices[0]
    scored = lm.loglikelihood(prompt=PROMPT, continuations=[text]).choices[0]
    assert (forced.text, forced.logprobs.token_logprobs) == (text, scored.token_logprobs)


def test_fifty_schemas_at_once_are_each_as_if_alone(lm):
    def run(number):
        schema = PERSON | {"required": PERSON["required"][: number % 5]}
        reply = lm.complete(
            prompt=PROMPT, json_schema=schema, seed=number, max_tokens=30, logprobs=1
        )
        return reply.model_dump()["choices"]

    with ThreadPoolExecutor(50) as pool:
        together = list(pool.map(run, range(50)))
    assert together == list(map(run, range(50)))
    assert len({choices[0]["text"] for choices in together}) > 25


def test_a_forced_tool_that_runs_out_of_tokens_says_length(lm):
    assert (
        lm.chat(messages=[QUESTION], max_tokens=3, **FORCED_TOOL).choices[0].finish_reason
        == "length"
    )


def test_tool_calls_stream_to_the_unstreamed_reply(roomy_model):
    body = {"messages": [QUESTION], "n": 3, "seed": 5, **FORCED_TOOL}
    with serve(roomy_model) as service:
        whole = ask(service, Route.CHAT, **body)
        chunks = read_stream(service.submit(Route.CHAT, body | {"stream": True}))
    assert fold(chunks)["choices"] == whole["choices"]
    for choice in whole["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, WEATHER["function"]["parameters"])


def called(reply):
    return {call.function.name for c in reply.choices for call in c.message.tool_calls or ()}


@pytest.mark.parametrize("mode", ["required", "auto"])
def test_only_allowed_tools_are_called(lm, mode):
    body = {"messages": [QUESTION], "tools": [WEATHER, CLOCK], "n": 30, "seed": 1, "max_tokens": 60}
    body |= {"response_format": {"type": "json_object"}}
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
    reply = lm.chat(tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **body)
    assert called(reply) == {"clock"}
    assert called(lm.chat(tool_choice=mode, **body)) == {"weather", "clock"}


def test_tools_with_a_format_give_a_call_or_content_in_it(lm):
    answer = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": {"const": "<tool_call>"}},
    }
    reply = lm.chat(
        messages=[QUESTION],
        tools=[CLOCK],
        response_format=answer,
        parallel_tool_calls=False,
        n=30,
        seed=1,
    )
    outcomes = {
        (c.finish_reason, c.message.content or None, len(c.message.tool_calls or ()))
        for c in reply.choices
    }
    assert outcomes == {("tool_calls", None, 1), ("stop", '"<tool_call>"', 0)}


@pytest.mark.parametrize("cut", [{"stop": ["\n"]}, {"stop": ["call"]}, {"max_tokens": 2}], ids=str)
@pytest.mark.parametrize("choice", ["required", FORCED_TOOL["tool_choice"]], ids=["any", "named"])
def test_a_required_call_that_is_cut_short_leaves_no_markup(lm, choice, cut):
    reply = lm.chat(messages=[QUESTION], tools=[WEATHER], tool_choice=choice, **cut)
    assert not reply.choices[0].message.content
    assert reply.choices[0].finish_reason == ("stop" if "stop" in cut else "length")


def test_a_reply_warns_of_what_a_tool_is_not_held_to(lm):
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "tag", "parameters": parameters}}
    (warning,) = lm.chat(messages=[QUESTION], tools=[tool], max_tokens=1).model_dump()["warnings"]
    assert (warning["code"], "`uniqueItems`" in warning["message"]) == ("schema_not_enforced", True)


def test_the_work_of_an_ambiguous_grammar_is_counted_over_all_prompts(lm, tokenizer, monkeypatch):
    monkeypatch.setattr(metered, "MAX_COSTLY_TOKENS", 50)
    body = {"grammar": 'root ::= s "!"\ns ::= s s | "a"', "max_tokens": 80, "seed": 1}
    body["logit_bias"] = bias(tokenizer, -100, "!")
    assert lm.complete(prompt="a", **body).choices[0].text == "a" * 80
    assert "too many ways" in refusal(lm.complete, prompt=list("abcdef"), **body).message


def test_a_grammar_waits_for_an_open_reasoning_block(lm, tokenizer):
    messages = [QUESTION, {"role": "assistant", "content": "<think>Well"}]
    choice = lm.chat(messages=messages, regex="yes", max_tokens=8, seed=1).choices[0]
    assert choice.finish_reason == "length"
    assert choice.message.reasoning_content
    assert not choice.message.content


def test_transitions_hold_between_all_neighbours(lm, tokenizer):
    even, odd = range(4, tokenizer.size, 2), range(3, tokenizer.size, 2)
    banned = {"other": None}
    table = {
        "states": {"even": list(even), "odd": list(odd)},
        "weights": {
            "start": banned | {"odd": None},
            "even": banned | {"even": None},
            "odd": banned | {"odd": None},
        },
    }
    reply = lm.complete(prompt=PROMPT, transitions=table, n=8, seed=1, return_token_ids=True)
    for choice in reply.choices:
        assert (len(choice.token_ids), choice.token_ids[0] % 2) == (16, 0)
        assert all((a + b) % 2 for a, b in pairwise(choice.token_ids))


def test_a_sentencepiece_model_writes_exactly_the_language(tmp_path):
    write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer)
    with load(tmp_path) as lm:
        texts = finished_texts(lm, n=100, regex="( the|the)東[aé]\n")
    assert len(texts) == 100
    assert set(texts) <= {f"{a}東{b}\n" for a in (" the", "the") for b in "aé"}
