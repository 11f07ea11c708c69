"""Compares the cpu backend with transformers' eager float32."""

import numpy as np

from tests.support.engine import random_ids, running_engine, score
from tests.support.reference import reference_logprobs


def assert_agrees_with_transformers(folder):
    # Against float64, transformers' chunked delta rule errs by more than our recurrence does.
    tolerance = 1e-3 if "linear_key_head_dim" in (folder / "config.json").read_text() else 2e-4
    trunk = random_ids(300).tolist()
    paths = [trunk, trunk[:40] + random_ids(30, 1).tolist(), [*trunk[:3], 7]]
    with running_engine(folder, threads=2, batch_tokens=70) as engine:
        results = score(engine, paths, k=5)
    for path, scores in zip(paths, results, strict=True):
        expected = reference_logprobs(folder, path)[:-1]
        own = expected[np.arange(len(path) - 1), path[1:]]
        np.testing.assert_allclose(scores.logprobs, own, atol=tolerance)
        np.testing.assert_allclose(scores.top_logprobs, -np.sort(-expected)[:, :5], atol=tolerance)
