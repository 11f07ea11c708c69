"""Tokens that run past the end of a grammar."""

import functools
import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from logitd._engine.jobs.conditional import enumeration
from logitd._grammar.matcher import GrammarConstraint
from tests.engine.conditional import brute
from tests.engine.conditional.brute import PROMPT
from tests.serving.helpers import load
from tests.support.tiny import write_llama

# A surrogate is a byte of a character: \xc3 \xa9 is é, and \xc3 \x97 is the multiplication sign.
TOKENS = [
    *("<s>", "c", "</s>", "a", "b", "ab", " ", " a", " b", " ab", "a.", "a. b", "1", "1a", "<"),
    *(".", "..", ".\n", ".a", "\n", "{", "}", "}\n", "{}\n", "雨", "雨雨", "雨a", "a雨", "a\u0301"),
    *("\udcc3", "\udca9", "\udca9a", "\udca9.", "\udc97", "\udc97a", "é", "éa", "a\udcc3", ".é"),
    "\udc97.",
]
ID = {token: number for number, token in enumerate(TOKENS)}
WORD = {"regex": " [ab]+[ .]", "max_tokens": 3}
CASES = {
    "a word and its end": WORD,
    "no cut in a word": {"regex": " ?a|1", "max_tokens": 2},
    "a cut that is no token": {"regex": r"a\. |\{\}", "max_tokens": 3},
    "no cut where it may go on": {"regex": r"a|a\.b|\.|\. ", "max_tokens": 3},
    "no spaces": {"regex": "雨|b雨", "max_tokens": 2},
    "characters in pieces": {"regex": "é|a?\xd7|\\.", "max_tokens": 3},
    "a special token": {"regex": "a?<", "max_tokens": 2},
    "a stop past the cut": WORD | {"stop": ["\n", ".."]},
    "a stop before the cut": {"regex": r" ?[ab]{0,2}|[ab]+ ?\.", "stop": ["."], "max_tokens": 3},
    "a stop token": WORD | {"stop_token_ids": [ID[" b"], ID[".\n"]]},
    "weights": WORD
    | {
        "logit_bias": {str(ID[" b"]): 3},
        "transitions": {"states": {"x": [ID[".."]]}, "weights": {"other": {"x": None}}},
    },
}
TOOL = {"type": "function", "function": {"name": "a"}}
CLOSE = 1e-4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shown = bytes_to_unicode()
    spell = lambda token: "".join(map(shown.get, token.encode(errors="surrogateescape")))  # noqa: E731
    ids = {spell(token): number for token, number in ID.items()}
    write = functools.partial(brute.write_tokenizer, ids=ids, merges=[])
    return write_llama(
        tmp_path_factory.mktemp("overruns"), vocab_size=len(ID), write_tokenizer=write
    )


@pytest.fixture(scope="module")
def lm(model):
    with load(model) as lm:
        yield lm


@functools.cache
def exact(model, name):
    return brute.texts(model, tokens=TOKENS, **CASES[name])


def listed(lm, **body):
    reply = lm.complete(prompt=PROMPT, enumerate=True, **{"n": 999} | body)
    return {choice.text: choice.probability for choice in reply.choices}


def last_tokens(model, name):
    return {TOKENS[path[-1]] for path, _, _ in brute.paths(model, tokens=TOKENS, **CASES[name])}


def test_the_reference_cuts_where_the_manual_says(model):
    assert last_tokens(model, "no cut in a word") == {"a", " a", "1", "a.", "a. b", "a雨"}
    assert last_tokens(model, "no spaces") == {"雨", "雨雨", "雨a"}
    pieces = ["é", "\udca9", "\udca9.", "\udc97", "\udc97a", "\udc97."]
    pieces += [".", "..", ".\n", ".a", ".é"]
    assert last_tokens(model, "characters in pieces") == set(pieces)


@pytest.mark.parametrize("name", CASES)
def test_the_list_and_its_tokens_equal_brute_force(lm, model, name):
    asked = {"enumerate": True, "n": 999, "logprobs": 0, "return_token_ids": True}
    reply = lm.complete(prompt=PROMPT, **asked, **CASES[name])
    found = {choice.text: choice.probability for choice in reply.choices}
    assert found == pytest.approx(exact(model, name), rel=CLOSE)
    assert (reply.proven, reply.unexplored) == (True, 0)
    paths = brute.paths(model, tokens=TOKENS, **CASES[name])
    for choice in reply.choices:
        tokens = max((path for path in paths if path[1] == choice.text), key=lambda p: p[2])[0]
        # A token that a stop string covers is not shown.
        tokens = tokens[: len(choice.token_ids) if name == "a stop before the cut" else None]
        assert tuple(choice.token_ids) == tokens
        own = [brute.row_after(model, tokens[:at])[token] for at, token in enumerate(tokens)]
        assert choice.logprobs.token_logprobs == pytest.approx(own, abs=CLOSE)


@settings(max_examples=150)
@given(st.sampled_from(sorted(CASES)), st.integers(1, 6), st.integers(1, 20), st.integers(1, 4))
def test_the_bounds_stay_true(lm, model, name, n, nodes, first):
    expected = exact(model, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(enumeration, "_FIRST_SLICE", first)
        patch.setattr(enumeration, "_NODES_AFTER_PROOF", 0)
        reply = lm.complete(prompt=PROMPT, enumerate=True, max_nodes=nodes, n=n, **CASES[name])
    for choice in reply.choices:
        more = math.inf if reply.unexplored is None else reply.unexplored
        assert choice.probability <= expected[choice.text] * (1 + CLOSE)
        assert choice.probability + more >= expected[choice.text] * (1 - CLOSE)
    if reply.proven:
        assert [choice.text for choice in reply.choices] == list(expected)[:n]


@pytest.mark.parametrize("name", CASES)
def test_particles_approach_brute_force(lm, model, name):
    body = {"particles": 10**5, "n": 10**5, "aggregate": True, "seed": 1, **CASES[name]}
    reply, counts = lm.complete(prompt=PROMPT, **body), Counter()
    for choice in reply.choices:
        counts[choice.text] += choice.count
    assert brute.total_variation(counts, exact(model, name)) < 0.02
    assert reply.log_evidence == pytest.approx(math.log(sum(exact(model, name).values())), abs=0.02)


def test_particles_draw_each_overrunning_token_at_its_own_odds(lm, model):
    body = {"particles": 10**5, "n": 10**5, "aggregate": True, "seed": 1, "return_token_ids": True}
    counts = {
        tuple(c.token_ids): c.count for c in lm.complete(prompt=PROMPT, **body, **WORD).choices
    }
    expected = {path: weight for path, _, weight in brute.paths(model, tokens=TOKENS, **WORD)}
    assert brute.total_variation(counts, expected) < 0.03


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        ({"structured_outputs": {"choice": ["a.", " b "]}}, r"a\.| b "),
        ({"grammar": 'root ::= " " [ab]+ [ .]'}, WORD["regex"]),
        ({"grammar": 'start: " " /[ab]+/ (" " | ".")'}, WORD["regex"]),
        ({"json_schema": {"type": "object", "additionalProperties": False}}, r"\{( |\n *)?\}"),
    ],
    ids=["choice", "gbnf", "lark", "json"],
)
def test_every_kind_of_grammar_counts_them(lm, model, grammar, regex):
    expected = brute.texts(model, tokens=TOKENS, regex=regex, max_tokens=3)
    assert listed(lm, max_tokens=3, **grammar) == pytest.approx(expected, rel=CLOSE)


@pytest.mark.parametrize("term", ["<[{}]>", "!<[{}]>"])
def test_a_token_that_the_grammar_names_is_not_its_text(lm, model, term):
    """Neither `..` for the token `.`, nor `.\\n` for any token but itself."""
    token = ID[".\n" if "!" in term else "."]
    row = [math.exp(logprob) for logprob in brute.row_after(model, ())]
    expected = 1 - row[token] - row[brute.EOS] if "!" in term else row[token]
    reply = lm.complete(
        prompt=PROMPT, particles=1, seed=1, grammar=f"root ::= {term.format(token)}"
    )
    assert math.exp(reply.log_evidence) == pytest.approx(expected, rel=CLOSE)


@pytest.mark.parametrize("more", [{}, {"stop": "z", "min_tokens": 1}, {"tools": [TOOL]}])
def test_chat_cuts_the_text_and_shows_the_whole_token(lm, more):
    body = {"regex": r"\.", "logit_bias": {str(ID[".\n"]): 30}, "enumerate": True, **more}
    chat = lm.chat(messages=[{"role": "user", "content": "a"}], logprobs=True, **body)
    (choice,) = chat.choices
    assert (choice.message.content, choice.finish_reason) == (".", "stop")
    assert [entry.token for entry in choice.logprobs.content] == [".\n"]


def test_a_filtered_phrase_past_the_cut_is_not_shown(model, tmp_path):
    (tmp_path / "filter").write_text("ab")
    body = {"regex": "a ", "logit_bias": {str(ID[" ab"]): 30}, "logprobs": 0}
    with load(model, content_filter=str(tmp_path / "filter")) as lm:
        (choice,) = lm.complete(prompt=PROMPT, enumerate=True, **body).choices
    assert (choice.text, choice.logprobs.tokens) == ("a ", ["a"])


def test_plain_sampling_keeps_its_mask(lm):
    body = {"regex": r"\.", "logit_bias": {str(ID[".\n"]): 30}, "return_token_ids": True}
    assert lm.complete(prompt=PROMPT, seed=1, **body).choices[0].token_ids == [ID["."]]


@pytest.mark.slow
def test_a_word_counts_before_the_next_word(monkeypatch):
    """In gpt2 most tokens start with a space, and one question to the grammar settles them all."""
    prompt, asked = "For breakfast she ate a bowl of", []
    ask = GrammarConstraint.exhausted_by
    monkeypatch.setattr(GrammarConstraint, "exhausted_by", lambda *x: asked.append(1) or ask(*x))
    with load("gpt2", cache_memory="96MB") as lm:
        reply = lm.complete(
            prompt=prompt, regex=" [a-z]+[ .,]", enumerate=True, n=45, max_nodes=600
        )
    cereal = sum(c.probability for c in reply.choices if c.text[:-1] == " cereal")
    assert cereal == pytest.approx(0.048, abs=0.001)
    assert len(asked) < 5 * 600
