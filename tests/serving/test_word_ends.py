"""Whitespace of several tokens, and `/v1/words`."""

import math

import numpy as np
import pytest

from logitd._interface.service import Route
from tests.serving.helpers import ask, load, refusal
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import write_llama


def mass_of(lm, context, data):
    """That what follows starts with these bytes, by trying every token at every step."""
    row, total = np.exp(lm.logprobs(context)[-1].astype(float)), 0
    for token, spelled in enumerate(lm.vocabulary):
        if spelled.startswith(data):
            total += row[token]
        elif spelled and data.startswith(spelled):
            total += row[token] * mass_of(lm, [*context, token], data[len(spelled) :])
    return total


@pytest.mark.parametrize("text", ["the\u3000sea is\u2009calm", "\u3000the\u3000\u3000sea"])
def test_split_whitespace_ends_a_word(lm, text):
    (scored,) = result = lm.score(text)
    words, path = result.to_pandas("word"), [0, *scored.ids.tolist()]
    spaced = [data.decode(errors="replace")[:1].isspace() for data in lm.vocabulary]
    split = {c.encode() for c in text if c.isspace() and c != " "}

    def ending(place):
        row = np.exp(lm.logprobs(path[: place + 1])[-1].astype(float))
        return row[spaced].sum() + row[2] + sum(mass_of(lm, path[: place + 1], s) for s in split)

    edges = [0, *np.cumsum(words.tokens)]
    masses = list(map(ending, edges))
    if not text[0].isspace():
        masses[0] = 1 - masses[0] + math.exp(lm.logprobs([0])[-1][2])
    expected = words.logprob + np.diff(np.log(masses))
    np.testing.assert_allclose(words.corrected_logprob, expected, atol=2e-5)


def test_it_depends_on_no_other_text_and_costs_no_other_text_a_token(tiny_model):
    plain, split = "the sea is calm", "the\u3000sea is\u3000calm"
    with load(tiny_model) as lm:
        alone = lm.score(plain).to_pandas("word")
        assert lm._calls.service.stats()["tokens_computed"] == 1 + alone.tokens.sum()
        both = lm.score([plain, split, "a\u2009b"]).to_pandas("word")
        assert both[both.document == 0].equals(alone)
        values = lm.score(split).to_pandas("word").surprisal.tolist()
        assert both[both.document == 1].surprisal.tolist() == values


@pytest.mark.parametrize("window", [2, 3, 7])
def test_it_looks_ahead_in_any_window_of_a_model_with_byte_fallback(tmp_path, window):
    with load(write_llama(tmp_path, write_tokenizer=write_sentencepiece_tokenizer)) as lm:
        words = lm.score("the\u3000sea\u3000is calm\u3000now", window=window).to_pandas("word")
    assert len(words) == 5
    assert np.isfinite(words.surprisal).all()
    assert (words.corrected_logprob != words.logprob).all()


def test_gpt2_expects_the_seventh_yes():
    with load("openai-community/gpt2", cache_memory="64MB") as lm:
        words = lm.score("\u3000".join(["はい"] * 7)).to_pandas("word")
    assert words.surprisal.iloc[-1] == pytest.approx(0.62, abs=0.01)


@pytest.mark.parametrize("text", ["The keeper counted  the\u3000ships.\n", "", " "])
@pytest.mark.parametrize("prefix", [None, 2])
def test_the_route_gives_the_rows_of_score(lm, service, text, prefix):
    rows = lm.score(text, prefix_token=prefix).to_pandas("word").drop(columns="document")
    reply = ask(service, Route.WORDS, text=text, prefix_token=prefix)
    assert reply["words"] == rows.to_dict("records")
    assert reply["prefix_token_id"] == (prefix or 0)


def test_the_route_refuses_a_text_past_the_context(service):
    assert refusal(ask, service, Route.WORDS, text="the sea " * 600).param == "text"
