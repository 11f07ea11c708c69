"""Each stage against a brute-force version, on made-up logits."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from logitd import _native
from logitd._engine.sampling import Adjustments, Shaping, ranks, shape
from tests.support.engine import ids

# Quarter steps make ties common.
values = st.one_of(st.integers(-40, 8).map(lambda x: x / 4), st.just(-math.inf))
rows = st.lists(values, min_size=1, max_size=70).filter(lambda row: max(row) > -math.inf)
shapings = st.builds(
    Shaping,
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    top_k=st.sampled_from([0, 0, 1, 2, 9, 500]),
    top_p=st.sampled_from([1, 1, 0, 1e-19, 0.31, 0.77, 0.993]),
    min_p=st.sampled_from([0, 0, 0.05, 0.6, 1]),
    temperature_first=st.booleans(),
)


def floats(row):
    return np.array(row, np.float32)


def likeliest_first(row):
    return sorted((t for t, x in enumerate(row) if x > -math.inf), key=lambda t: (-row[t], t))


def softmax(row, tokens, temperature):
    weights = np.exp((np.array([row[t] for t in tokens], float) - row[tokens[0]]) / temperature)
    return weights / weights.sum()


def brute_force(row, shaping):
    kept = likeliest_first(row)
    if shaping.temperature == 0:
        return {kept[0]: 0.0}
    early = shaping.temperature if shaping.temperature_first else 1
    kept = kept[: shaping.top_k or None]
    if shaping.top_p < 1:
        mass = np.cumsum(softmax(row, kept, early))
        kept = kept[: int(np.argmax(mass >= shaping.top_p)) + 1]
    chances = softmax(row, kept, early)
    kept = [t for t, p in zip(kept, chances, strict=True) if p >= shaping.min_p * chances[0]]
    return dict(zip(kept, np.log(softmax(row, kept, shaping.temperature)), strict=True))


def survivors(row, shaping):
    logprobs = shape(floats(row), shaping).logprobs().tolist()
    return {token: logprob for token, logprob in enumerate(logprobs) if logprob > -math.inf}


@settings(max_examples=500)
@given(rows, shapings)
def test_truncation_and_temperature(row, shaping):
    assert survivors(row, shaping) == pytest.approx(brute_force(row, shaping), abs=1e-5)


@pytest.mark.parametrize("shaping", [Shaping(top_p=0.5), Shaping(0.7, 3000, 0.8, 0.002, True)])
def test_on_a_real_sized_vocabulary(shaping):
    row = floats(np.random.default_rng(0).normal(0, 3, 50_257)).tolist()
    assert survivors(row, shaping) == pytest.approx(brute_force(row, shaping), abs=1e-5)


def test_top_p_finds_its_last_token_among_many_that_are_nearly_alike():
    row = floats(np.random.default_rng(0).integers(0, 90, 1000) / 1024).tolist()
    for shaping in Shaping(top_p=0.123), Shaping(top_p=0.9), Shaping(top_p=1 - 1e-9):
        assert survivors(row, shaping).keys() == brute_force(row, shaping).keys()


@pytest.mark.parametrize(("top_p", "kept"), [(0.25, [1]), (0.26, [1, 3]), (0.45, [1, 3])])
def test_top_p_keeps_the_fewest_that_reach_it(top_p, kept):
    row = np.log([0.19, 0.25, 0.18, 0.2, 0.18])
    assert list(survivors(row, Shaping(top_p=top_p))) == kept


@pytest.mark.parametrize("first", [False, True])
def test_a_vanishing_temperature_is_greedy(first):
    shaping = Shaping(1e-300, top_p=0.9, min_p=0.1, temperature_first=first)
    distribution = shape(floats([-3, -1, -2e30]), shaping)
    assert {distribution.draw(1, stream, 0) for stream in range(50)} == {1}


def test_a_row_with_nothing_left_is_empty():
    assert shape(floats([-math.inf] * 3), Shaping(top_p=0.5)).empty


@given(
    logits=st.lists(st.floats(-8, 8, width=32), min_size=6, max_size=6),
    prompt=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    output=st.lists(st.integers(0, 5), max_size=8),
    bias=st.dictionaries(st.integers(0, 5), st.floats(-10, 10)),
    penalties=st.tuples(st.floats(-2, 2), st.floats(-2, 2), st.sampled_from([1, 0.5, 1.7])),
)
def test_bias_and_penalties(logits, prompt, output, bias, penalties):
    presence, frequency, repetition = penalties
    total, counts, expected = math.log(sum(map(math.exp, logits))), Counter(output), []
    for token, logit in enumerate(logits):
        logit += bias.get(token, 0)
        if token in prompt + output:
            logit = logit * repetition if logit < 0 else logit / repetition
        expected.append(logit - presence * (token in counts) - frequency * counts[token] - total)
    row = floats([logit - total for logit in logits])
    Adjustments(bias, *penalties).apply(row, total, ids(prompt + output), len(prompt))
    assert row.tolist() == pytest.approx(expected, abs=2e-5)


@given(rows, st.integers(0, 80), st.sampled_from([1, 20]))
def test_top_and_ranks(row, k, copies):
    row = row * copies
    order = likeliest_first(row)
    assert _native.top(floats(row), k) == (order[:k], [row[token] for token in order[:k]])
    assert ranks(floats(row), order) == list(range(1, len(order) + 1))


@given(st.lists(st.booleans(), max_size=96), st.integers(1, 100))
def test_mask(allowed, size):
    assume(allowed)
    packed = np.packbits(allowed + [False] * (-len(allowed) % 32), bitorder="little")
    row = np.zeros(size, np.float32)
    _native.apply_mask(row, packed.view(np.int32))
    assert (row == 0).tolist() == (allowed + [False] * size)[:size]
