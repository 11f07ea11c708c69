import random

import numpy as np
import pytest

from logitd._engine.jobs.transitions import Transitions
from logitd._protocol.errors import RequestError

STATES = {"A": [0, 1], "B": [2, 5], "empty": []}
WEIGHTS = {"start": {"B": None}, "A": {"A": None, "B": 1.5}, "other": {"other": -2, "A": 0.25}}
SIZE = 7


def weights_after(tokens):
    def state(token):
        return next((name for name, ids in STATES.items() if token in ids), "other")

    row = WEIGHTS.get(state(tokens[-1]) if tokens else "start", {})
    weights = [row.get(state(token), 0) for token in range(SIZE)]
    return [-np.inf if weight is None else weight for weight in weights]


def test_a_walk_with_copies_and_retreats_follows_the_table():
    rng = random.Random(0)
    constraint, tokens = Transitions(STATES, WEIGHTS, SIZE), []
    for _ in range(200):
        row = np.arange(SIZE, dtype=np.float32)
        constraint.apply(row)
        assert (row - np.arange(SIZE)).tolist() == weights_after(tokens)
        assert [constraint.allows(token) for token in range(SIZE)] == np.isfinite(row).tolist()
        constraint.copy().advance(0)
        if rng.random() < 0.3:
            count = rng.randint(0, len(tokens))
            constraint.retreat(count)
            tokens = tokens[: len(tokens) - count]
        else:
            tokens.append(rng.randrange(SIZE))
            constraint.advance(tokens[-1])


@pytest.mark.parametrize(
    ("states", "weights", "message"),
    [
        ({"A": [7]}, {}, "id 7, and ids run from 0 to 6"),
        ({"A": [-1]}, {}, "id -1"),
        ({"A": [1], "B": [1]}, {}, "id 1 is in both state 'A' and state 'B'"),
        ({"start": [1]}, {}, "before the first token"),
        ({"A": [1]}, {"C": {"A": 1}}, "'C'"),
        ({"A": [1]}, {"A": {"C": 1}}, "'C'"),
        ({"A": [1]}, {"A": {"start": 1}}, "cannot lead to it"),
        ({"A": [1]}, {"A": {"A": 1e39}}, "must lie within"),
        ({"A": [1]}, {"A": {"A": float("nan")}}, "must lie within"),
    ],
)
def test_a_bad_table_is_refused(states, weights, message):
    with pytest.raises(RequestError, match=message) as caught:
        Transitions(states, weights, SIZE)
    assert caught.value.param == "transitions"
