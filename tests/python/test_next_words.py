import codecs
import math
import unicodedata
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from tests.serving.helpers import HELLO, load, refusal
from tests.support.reference import SMOLLM2, reference_logprobs


def probability(model, vocabulary, ends, context, text, floor):
    """By transformers, over every way to spell the text and then something that ends a word."""
    by_start = defaultdict(list)
    for token, data in enumerate(vocabulary):
        by_start[data[:1]].append((token, data))

    @cache
    def odds(path):
        return np.exp(reference_logprobs(model, [*context, *path])[-1].astype(np.float64))

    def after(path, mass, rest, begun):
        """`begun` is what has been spelled past the text."""
        if first := codecs.utf_8_decode(begun, "replace", False)[0][:1]:
            return 0 if unicodedata.category(first)[0] in "LMN" else mass
        if mass < floor:
            return 0
        total = 0
        for token, data in by_start[rest[:1]] if rest else enumerate(vocabulary):
            share = mass * odds(path)[token]
            if token in ends:
                total += 0 if rest or begun else share
                continue
            # Bytes that break a character spell nothing.
            is_sound = rest or bool(begun) == (b"\x80" <= data < b"\xc0")
            if data and is_sound and (rest.startswith(data) or data.startswith(rest)):
                total += after((*path, token), share, rest[len(data) :], begun + data[len(rest) :])
        return total

    return after((), 1.0, text.encode(), b"")


@pytest.fixture(scope="module")
def real():
    with load(SMOLLM2, cache_memory="256MB") as lm:
        yield lm


def test_a_word_has_the_mass_of_all_its_tokenisations(real):
    words = real.next_words("The capital of Burkina Faso is", 4)
    context = [0, *real.tokenize("The capital of Burkina Faso is")]
    word, found = max(words, key=lambda each: len(real.tokenize(f" {each.word}")))
    assert len(real.tokenize(f" {word}")) > 2
    assert found == pytest.approx(
        probability(SMOLLM2, real.vocabulary, {2}, context, f" {word}", 1e-6), rel=1e-3
    )


def test_the_list_is_the_likeliest_of_the_words_that_are_drawn(real):
    context = "She poured herself a cup of"
    draws = real.complete(context, add_bos=True, n=20_000, max_tokens=1, aggregate=True, seed=1)
    words = real.next_words(context, 5)
    commonest = sorted(draws.choices, key=lambda choice: -choice.count)[:2]
    assert [each.word for each in words[:2]] == [choice.text.strip() for choice in commonest]
    for each, choice in zip(words, commonest, strict=False):
        assert each.probability == pytest.approx(choice.count / 20_000, rel=0.06)
    assert [each.probability for each in words] == sorted(dict(words).values(), reverse=True)
    assert real.next_words(f"{context} ", 5) == words
    longer = real.next_words(context, 40)
    assert dict(longer[:5]) == pytest.approx(dict(words), rel=1e-3)
    assert math.fsum(dict(longer).values()) < 1


@pytest.mark.parametrize(
    ("context", "spaces"), [("the sea is", [" "]), ("the sea\n", ["", " "]), (HELLO, ["", " "])]
)
def test_a_space_comes_first_only_where_one_is_needed(lm, tiny_model, context, spaces):
    ids = [0] * isinstance(context, str) + lm.tokenize(context)
    for word, found in lm.next_words(context, 2):
        parts = [
            probability(tiny_model, lm.vocabulary, {2}, ids, space + word, 1e-6) for space in spaces
        ]
        assert found == pytest.approx(sum(parts), rel=1e-2)


def test_bad_arguments_are_named(lm, tiny_model):
    assert refusal(lm.next_words, "a", 0).param == "n"
    assert "must be a string" in refusal(lm.next_words, 5).message
    assert refusal(lm.next_words, "sea " * 900).code == "context_length_exceeded"
    with load(tiny_model, max_nodes=3) as small:
        assert "max_nodes" in refusal(small.next_words, "a").message
