from itertools import count, islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._protocol.errors import LoadError, RequestError
from logitd._replay import pipeline
from logitd._replay.pipeline import Outcome, Work, run_in_order
from logitd._replay.prefixes import prefix_order
from logitd._service.base import Route

BLOCKS = st.lists(st.sampled_from([b"a" * 32, b"b" * 32, b"c" * 32]), max_size=4).map(b"".join)


class Probe(Work):
    """Scores two tokens, and notes when it starts and ends."""

    size = 10

    def __init__(self, number, log, prompt=b"", fault=None):
        self.number, self.log, self.prompt, self.fault = number, log, prompt, fault

    def start(self, service):
        if self.fault:
            raise self.fault
        self.log.append(+1)
        body = {"prompt": [3, 4], "max_tokens": 0, "echo": True, "logprobs": 0}
        return service.submit(Route.COMPLETIONS, body)

    def finish(self, service, call):
        self.log.append(-1)
        return Outcome(b"%99d\n" % self.number)

    def fail(self, service, error):
        return Outcome(b"%d\n" % error.status, failed=True)

    def is_answered_by(self, result):
        return False


def prefixes(prompt):
    return {prompt[: end + 1] for end in range(len(prompt))}


@given(st.lists(BLOCKS, max_size=30))
def test_a_cache_of_one_prompt_would_compute_each_prefix_once(prompts):
    order = prefix_order(prompts)
    assert sorted(order) == list(range(len(prompts)))
    ordered = [b"", *(prompts[index] for index in order)]
    computed = sum(len(prefixes(b) - prefixes(a)) for a, b in pairwise(ordered))
    assert computed == len(set().union(*map(prefixes, prompts)))


def test_prompts_that_share_little_keep_their_order():
    prompts = [b"The %d lighthouse keepers counted ships all night" % n for n in (9, 1, 5, 10)]
    assert prefix_order(prompts) == [0, 1, 2, 3]


def test_an_endless_input_is_read_one_window_ahead(service):
    numbers = count()
    outcomes = run_in_order(service, (Probe(number, []) for number in numbers), 8)
    assert [int(outcome.data) for outcome in islice(outcomes, 50)] == list(range(50))
    outcomes.close()
    assert next(numbers) <= pipeline._WINDOW_LINES + 1


def test_no_more_than_the_limit_are_in_flight(service):
    log = []
    assert len(list(run_in_order(service, [Probe(n, log) for n in range(200)], 3))) == 200
    assert max(sum(log[:end]) for end in range(len(log))) <= 3


def test_results_that_wait_for_their_turn_are_bounded(service, monkeypatch):
    monkeypatch.setattr(pipeline, "_HELD_BYTES", 1000)
    log = []
    # Left alone, all the even lines would run before line 1.
    works = [Probe(number, log, b"%d" % (number % 2) * 64) for number in range(200)]
    for number, outcome in enumerate(run_in_order(service, works, 4)):
        assert int(outcome.data) == number
        assert log.count(-1) - number <= 1000 // 100 + 4 + 2


def test_a_fault_fails_one_line(service):
    works = [Probe(0, []), Probe(1, [], fault=KeyError()), Probe(2, [])]
    assert [int(outcome.data) for outcome in run_in_order(service, works, 4)] == [0, 500, 2]


def test_a_dead_engine_stops_the_run_and_fails_no_line(service, monkeypatch):
    monkeypatch.setattr(type(service), "failure", "out of memory")
    works = [Probe(0, [], fault=RequestError("gone", status=500))]
    with pytest.raises(LoadError, match="out of memory"):
        next(run_in_order(service, works, 4))
