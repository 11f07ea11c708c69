import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from logitd._backends.readouts import Summary
from logitd._backends.torch.devices import find_device
from logitd._backends.torch.readouts import log_sum_exps, logprobs_on_device, summarise


def on_device(logits):
    return torch.tensor(logits, device=find_device(None))


def summary_of(logits, k):
    summarise(logits, log_sum_exps(logits), summary := Summary.empty(len(logits), k))
    return summary


def rows():
    random = np.random.default_rng(0)
    spread = random.normal(0, 3, 500)
    return np.array(
        [
            spread,
            spread + 1000,
            spread.round(),
            np.zeros(500),
            # Different logits, whose logprobs round to one value.
            random.uniform(0, 1e-7, 500),
            np.where(spread > 7, spread, -np.inf),
        ],
        np.float32,
    )


@pytest.mark.parametrize("k", [0, 1, 5, 60, 500])
def test_summary_is_that_of_a_full_stable_sort(k):
    logits = rows()
    summary = summary_of(on_device(logits), k)
    np.testing.assert_allclose(
        summary.log_sum_exp, logsumexp(logits.astype(float), 1), atol=1e-6, rtol=0
    )
    logprobs = (logits.astype(float) - summary.log_sum_exp[:, None]).astype(np.float32)
    order = np.argsort(-logprobs, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(summary.top_ids, order)
    np.testing.assert_array_equal(summary.top_logprobs, np.take_along_axis(logprobs, order, 1))
    whole = logprobs_on_device(on_device(logits), summary.log_sum_exp)
    np.testing.assert_array_equal(whole.cpu(), logprobs)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_overflow_shows_in_its_own_row(bad):
    logits = rows()[:2]
    logits[0, 7] = bad
    assert np.isfinite(summary_of(on_device(logits), 3).log_sum_exp).tolist() == [False, True]
