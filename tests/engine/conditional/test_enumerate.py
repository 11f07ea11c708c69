import functools
import itertools
import math
import re
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._engine.jobs.conditional import enumeration
from logitd._engine.jobs.conditional.tails import TailBound
from logitd._engine.jobs.generation import Generation
from logitd._text.stops import Stops
from tests.engine.conditional import brute
from tests.engine.conditional.brute import PROMPT
from tests.engine.conditional.cases import CASES
from tests.serving.helpers import HELLO, load, refusal
from tests.support.engine import tokenizer_of
from tests.support.reference import reference_logprobs

CLOSE = 1e-4


def listed(reply):
    return {choice.text: choice.probability for choice in reply.choices}


@functools.cache
def exact(model, name):
    return brute.texts(model, **CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_the_whole_list_equals_brute_force(lm, model, name):
    case = CASES[name]
    expected, paths = brute.texts(model, **case), brute.paths(model, **case)
    reply = lm.complete(prompt=PROMPT, enumerate=True, n=5000, **case)
    assert listed(reply) == pytest.approx(expected, rel=CLOSE)
    assert list(listed(reply)) == list(expected)
    assert (reply.proven, reply.unexplored, reply.seed, reply.warnings) == (True, 0, None, None)
    assert len(paths) > len(expected), "some text has several tokenisations"
    for choice in reply.choices:
        assert choice.logprob == pytest.approx(math.log(choice.probability))


def test_a_choice_shows_its_likeliest_tokens_with_their_logprobs(lm, model):
    case = CASES["ends by itself"]
    asked = {"logprobs": 2, "return_token_ids": True, "n": 4}
    for choice in lm.complete(prompt=PROMPT, enumerate=True, **asked, **case).choices:
        spellings = [p for p in brute.paths(model, **case) if p[1] == choice.text]
        tokens = max(spellings, key=lambda path: path[2])[0]
        assert tuple(choice.token_ids) == tokens
        rows = [brute.row_after(model, tokens[:at]) for at in range(len(tokens))]
        own = [row[token] for row, token in zip(rows, tokens, strict=True)]
        assert choice.logprobs.token_logprobs == pytest.approx(own, abs=CLOSE)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs]
        assert best == pytest.approx(list(map(max, rows)), abs=CLOSE)


@settings(max_examples=150)
@given(st.sampled_from(sorted(CASES)), st.integers(1, 8), st.integers(1, 60), st.integers(1, 4))
def test_the_bound_is_never_too_small_and_a_proof_never_wrong(lm, model, name, n, nodes, first):
    expected = exact(model, name)
    with pytest.MonkeyPatch.context() as patch:
        # As if the vocabulary were large, and with no search after the proof to hide a bad one.
        patch.setattr(enumeration, "_FIRST_SLICE", first)
        patch.setattr(enumeration, "_NODES_AFTER_PROOF", 0)
        body = {"prompt": PROMPT, "enumerate": True, "max_nodes": nodes, **CASES[name]}
        reply = lm.complete(**body, n=n)
        everything = lm.complete(**body, n=5000)
    for text, probability in listed(reply).items():
        assert probability <= expected[text] * (1 + CLOSE)
        if reply.unexplored is not None:
            assert probability + reply.unexplored >= expected[text] * (1 - CLOSE)
    if everything.unexplored is None:
        assert name == "raised"
    else:
        found = sum(listed(everything).values())
        assert found + everything.unexplored >= sum(expected.values()) * (1 - CLOSE)
    if reply.proven:
        assert list(listed(reply)) == list(expected)[:n]
    elif len(reply.choices) < n:
        assert [warning.code for warning in reply.warnings] == ["max_nodes_reached"]


def test_an_endless_language_is_proven_without_a_visit_to_most_of_it(lm, model):
    case = {"regex": r"[ab]+\.", "max_tokens": 40}
    reply = lm.complete(prompt=PROMPT, enumerate=True, n=3, max_nodes=200, **case)
    short = list(brute.texts(model, **case | {"max_tokens": 4}).items())[:3]
    assert listed(reply) == pytest.approx(dict(short), rel=CLOSE)
    assert reply.proven
    assert reply.unexplored > 0


def test_open_text_is_proven_in_a_wide_vocabulary(wide, tiny_model):
    prompt = [40, 41]
    first = reference_logprobs(tiny_model, prompt)[-1]
    reply = wide.complete(prompt=prompt, enumerate=True, n=200, max_tokens=1, logprobs=0)
    assert [c.logprob for c in reply.choices] == pytest.approx(np.sort(first)[:-201:-1], abs=CLOSE)
    assert reply.proven


@pytest.mark.parametrize("stop", [[], ["b."], ["0", "ab"]], ids=str)
def test_no_text_gains_more_from_a_row_than_its_bound(model, stop):
    tokenizer, spell = tokenizer_of(model), brute.TOKENS
    stops = Stops(stop) if stop else None
    tails = TailBound(
        Generation(prompt=None, max_tokens=9, tokenizer=tokenizer, stops=stops, emit=None)
    )
    outputs = ["".join(each) for each in itertools.product(spell[3:], repeat=2)]
    for row in np.random.default_rng(0).normal(size=(20, len(spell))).astype(np.float32):
        gains = defaultdict(set)
        for output in outputs:
            text = re.split("|".join(map(re.escape, stop)) or "$", output)[0]
            gains[text] |= {t for t, data in enumerate(spell) if output.startswith(data)}
        most = max(np.exp(row[list(tokens)]).sum() for tokens in gains.values())
        assert most <= math.exp(tails.heaviest_text(row)) < np.exp(row).sum()


def test_a_long_output_is_found_although_few_nodes_are_allowed(wide):
    reply = wide.complete(
        prompt="a", enumerate=True, regex="[a-z]{40}", max_tokens=40, max_nodes=99
    )
    assert re.fullmatch("[a-z]{40}", reply.choices[0].text)
    assert not reply.proven


def test_chat_and_several_prompts_give_what_each_prompt_does(lm):
    body = {"enumerate": True, "n": 3, **CASES["ends by itself"]}
    alone = [lm.complete(prompt=prompt, **body) for prompt in (PROMPT, [0, 4])]
    both = lm.complete(prompt=[PROMPT, [0, 4]], **body)
    assert [c.probability for c in both.choices] == [p for r in alone for p in listed(r).values()]
    assert both.unexplored == [reply.unexplored for reply in alone]
    chat = lm.chat(messages=[{"role": "user", "content": "ca"}], **body)
    assert {c.message.content: c.probability for c in chat.choices} == listed(alone[0])


@pytest.mark.parametrize(
    "grammar",
    [
        {"structured_outputs": {"choice": ["ababa", "abab."]}},
        {"grammar": 'root ::= "abab" ("a" | ".")'},
        {"grammar": 'start: "abab" ("a" | ".")'},
    ],
    ids=["choice", "gbnf", "lark"],
)
def test_every_kind_of_grammar_counts_every_spelling(lm, model, grammar):
    reply = lm.complete(prompt=PROMPT, enumerate=True, n=9, max_tokens=5, **grammar)
    assert listed(reply) == pytest.approx(brute.texts(model, **CASES["forced text"]), rel=CLOSE)


def test_text_that_the_vocabulary_cannot_spell_only_has_no_weight(lm, model):
    reply = lm.complete(prompt=PROMPT, enumerate=True, n=9, max_tokens=3, regex="aaz|bb")
    assert listed(reply) == pytest.approx(brute.texts(model, max_tokens=3, regex="bb"), rel=CLOSE)


def test_tool_calls_can_be_enumerated(wide):
    tools = [{"type": "function", "function": {"name": name}} for name in ("sail", "rest")]
    reply = wide.chat(
        messages=HELLO,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        enumerate=True,
        max_nodes=200,
        max_tokens=100,
    )
    assert reply.choices[0].message.tool_calls[0].function.name in ("sail", "rest")


def test_a_hybrid_equals_brute_force(hybrid):
    case = CASES["stop inside a token"]
    with load(hybrid, backend="cpu") as lm:
        reply = lm.complete(prompt=PROMPT, enumerate=True, n=99, **case)
    assert listed(reply) == pytest.approx(brute.texts(hybrid, **case), rel=2e-3)


def test_a_constraint_that_nothing_satisfies_is_an_error(lm):
    error = refusal(lm.complete, prompt=PROMPT, enumerate=True, regex="0{3}", max_tokens=2)
    assert (error.code, error.status) == ("nothing_to_draw", 400)
    assert "No output of at most 2 tokens satisfies" in error.message
