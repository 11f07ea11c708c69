import numpy as np
import pytest
from scipy import stats

from logitd import _native
from logitd._engine.sampling import Shaping, prompt_key, shape
from tests.support.engine import ids

CHANCES = np.random.default_rng(0).dirichlet(np.full(300, 2.0))
DISTRIBUTION = shape(np.log(CHANCES).astype(np.float32), Shaping())


def draws(key, count, step=0, distribution=DISTRIBUTION):
    streams = np.empty(count, np.int32)
    tokens, ends = distribution.split(key, np.arange(count, dtype=np.int32), step, streams)
    drawn = np.empty(count, int)
    drawn[streams] = np.repeat(tokens, np.diff([0, *ends]))
    return drawn


@pytest.mark.parametrize(
    ("key", "stream", "step", "words"),
    [
        (0, 0, 0, 0x6627E8D5_E169C58D),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, 0x408F276D_41C83B0E),
        (0x299F31D0_A4093822, 0x85A308D3_243F6A88, 0x03707344_13198A2E, 0xD16CFE09_94FDCCEB),
    ],
)
def test_the_generator_gives_the_known_answers_of_philox4x32_10(key, stream, step, words):
    assert _native.uniform(key, stream, step) == (words >> 11) / 2**53


def test_a_draw_is_the_inverse_cdf_alone_or_among_many():
    uniforms = [_native.uniform(5, stream, 3) for stream in range(2000)]
    expected = np.searchsorted(np.cumsum(CHANCES), uniforms, "right").tolist()
    assert [DISTRIBUTION.draw(5, stream, 3) for stream in range(2000)] == expected
    assert draws(5, 300_000, step=3)[:2000].tolist() == expected
    tokens, ends = DISTRIBUTION.split(5, np.arange(2000, dtype=np.int32), 3)
    assert np.repeat(tokens, np.diff([0, *ends])).tolist() == sorted(expected)


def test_goodness_of_fit():
    counts = np.bincount(draws(prompt_key(1, ids([5])), 10**6), minlength=len(CHANCES))
    assert 0.001 < stats.chisquare(counts, CHANCES * 10**6).pvalue < 0.999


@pytest.mark.parametrize(
    ("seed", "prompt", "step", "shift"), [(2, 5, 0, 0), (1, 6, 0, 0), (1, 5, 1, 0), (2, 5, 0, 1)]
)
def test_seeds_prompts_and_steps_are_independent(seed, prompt, step, shift):
    die = shape(np.zeros(6, np.float32), Shaping())
    first = draws(prompt_key(1, ids([5])), 60_000, 0, die)
    second = np.roll(draws(prompt_key(seed, ids([prompt])), 60_000, step, die), shift)
    assert stats.chisquare(np.bincount(first * 6 + second)).pvalue > 0.001
