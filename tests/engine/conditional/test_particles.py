import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd import _native
from logitd._engine.sampling import Shaping, shape
from tests.engine.conditional import brute
from tests.engine.conditional.brute import PROMPT
from tests.engine.conditional.cases import CASES
from tests.serving.helpers import load, refusal

MANY = {"prompt": PROMPT, "n": 200_000, "aggregate": True, "seed": 1}
BIASED = [
    "one or eight",
    "forced text",
    "cut by length",
    "stop inside a token",
    "lowered",
    "raised",
]


def counts(reply):
    counted = Counter()
    for choice in reply.choices:
        counted[choice.text] += choice.count
    return counted


@pytest.mark.parametrize("name", CASES)
def test_draws_and_evidence_approach_brute_force(lm, model, name):
    expected = brute.texts(model, **CASES[name])
    reply = lm.complete(particles=20_000, **MANY, **CASES[name])
    assert brute.total_variation(counts(reply), expected) < 0.025
    assert reply.log_evidence == pytest.approx(math.log(sum(expected.values())), abs=0.05)
    assert 1 <= reply.effective_particles <= 20_000
    if name in BIASED:
        assert brute.total_variation(counts(lm.complete(**MANY, **CASES[name])), expected) > 0.1


@pytest.mark.parametrize("particles", [1, 3])
def test_the_evidence_of_few_particles_is_unbiased(lm, model, particles):
    case = CASES["raised"] | {"max_tokens": 5}
    # Each repeat of a prompt has draws of its own.
    reply = lm.complete(prompt=[PROMPT] * 600, particles=particles, seed=2, **case)
    evidence = np.exp(reply.log_evidence) / sum(brute.texts(model, **case).values())
    error = evidence.std() / math.sqrt(len(evidence))
    assert 0.005 < error < 0.08
    assert abs(evidence.mean() - 1) < 3 * error


def test_without_constraints_all_weights_are_equal(lm):
    reply = lm.complete(prompt=PROMPT, particles=500, max_tokens=3, seed=1)
    assert reply.log_evidence == pytest.approx(0, abs=1e-5)
    assert reply.effective_particles == pytest.approx(500)


def test_resampling_keeps_the_particles_of_a_long_output_effective(wide):
    body = {"prompt": "a", "regex": "[a-e ]{24}", "max_tokens": 24, "seed": 1}
    assert wide.complete(particles=100, **body).effective_particles > 25


def test_listed_choices_are_the_counted_ones_in_a_random_order(lm, model):
    body = {"prompt": PROMPT, "particles": 1000, "n": 300, "seed": 5, **CASES["one or eight"]}
    choices = lm.complete(**body, logprobs=0, return_token_ids=True).choices
    texts = [choice.text for choice in choices]
    assert Counter(texts) == counts(lm.complete(**body, aggregate=True))
    assert sum(map(str.__ne__, texts, texts[1:])) > 50
    for choice in choices:
        tokens = tuple(choice.token_ids)
        own = [brute.row_after(model, tokens[:at])[token] for at, token in enumerate(tokens)]
        assert choice.logprobs.token_logprobs == pytest.approx(own, abs=1e-4)


def test_an_unseeded_reply_names_the_seed_that_repeats_it(lm):
    body = {
        "prompt": PROMPT,
        "particles": 20,
        "n": 20,
        **CASES["cut by length"] | {"max_tokens": 9},
    }
    reply = lm.complete(**body)
    assert lm.complete(**body, seed=reply.seed).choices == reply.choices


def test_a_hybrid_approaches_brute_force(hybrid):
    expected = brute.texts(hybrid, **CASES["one or eight"])
    with load(hybrid, backend="cpu") as lm:
        reply = lm.complete(particles=20_000, **MANY, **CASES["one or eight"])
    assert brute.total_variation(counts(reply), expected) < 0.025


def test_a_constraint_that_nothing_satisfies_is_an_error(lm):
    error = refusal(lm.complete, prompt=PROMPT, particles=50, regex="0{3}", max_tokens=2)
    assert (error.code, error.status) == ("nothing_to_draw", 400)
    assert "satisfies the request's constraints" in error.message


@given(
    st.lists(st.floats(-200, 0) | st.just(-math.inf), max_size=30),
    st.integers(1, 10**6) | st.integers(1, 9),
    st.floats(0, 1, exclude_max=True),
)
def test_each_token_gets_its_expected_count_rounded(logits, count, offset):
    row = np.array([*logits, -1], np.float32)
    tokens, shares = shape(row, Shaping()).apportion(count, offset)
    got = np.zeros(len(row))
    got[tokens] = shares
    weights = np.exp(row.astype(np.float64))
    assert got.sum() == count
    assert min(shares) >= 1
    assert np.isfinite(row[tokens]).all()
    assert np.abs(got - count * weights / weights.sum()).max() <= 1 + 1e-6 * count


@given(st.lists(st.floats(-5000, 5000) | st.just(-math.inf), min_size=2, max_size=9))
def test_sums_of_logs_match_numpy(logs):
    close = {"rel": 1e-13, "abs": 1e-13}
    assert _native.log_add(*logs[:2]) == pytest.approx(np.logaddexp(*logs[:2]), **close)
    assert _native.log_sum_exp(np.array(logs)) == pytest.approx(np.logaddexp.reduce(logs), **close)
