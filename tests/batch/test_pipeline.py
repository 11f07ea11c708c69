import json
from itertools import accumulate, count, islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._batch import backlog, retries
from logitd._batch import runner as pipeline
from logitd._batch.prefixes import run_order
from logitd._batch.replay.requests import read_request
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Route
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.source import Line
from tests.batch.support import run_in_order

BLOCKS = st.lists(st.sampled_from([b"a" * 32, b"b" * 32, b"c" * 32]), max_size=4).map(b"".join)


class Probe(Work):
    """Scores two tokens, and notes when it starts and ends."""

    size = memory = 10

    def __init__(self, number, log, prompt=b"", fault=None):
        self.number, self.log, self.prompt, self.fault = number, log, prompt, fault

    def run(self, service):
        if self.fault:
            raise self.fault
        self.log.append(+1)
        body = {"prompt": [3, 4], "max_tokens": 0, "echo": True, "logprobs": 0}
        yield service.submit(Route.COMPLETIONS, body)
        self.log.append(-1)
        return Outcome(b"%99d\n" % self.number)

    def fail(self, service, error):
        return Outcome(b"%d\n" % error.status, failed=True)


class Crowded(Probe):
    """Is turned away if more than `room` lines are running."""

    room = 3

    def run(self, service):
        if sum(self.log) >= self.room:
            self.log.append(0)
            raise RequestError("The memory is full.", code="memory_full", status=429)
        return (yield from super().run(service))


def prefixes(prompt):
    return {prompt[: end + 1] for end in range(len(prompt))}


@given(st.lists(BLOCKS, max_size=30))
def test_a_cache_of_one_prompt_would_compute_each_prefix_once(prompts):
    order = run_order(prompts)
    assert sorted(order) == list(range(len(prompts)))
    ordered = [b"", *(prompts[index] for index in order)]
    computed = sum(len(prefixes(b) - prefixes(a)) for a, b in pairwise(ordered))
    assert computed == len(set().union(*map(prefixes, prompts)))


def test_prompts_that_share_little_keep_their_order():
    prompts = [b"The %d lighthouse keepers counted ships all night" % n for n in (9, 1, 5, 10)]
    assert run_order(prompts) == [0, 1, 2, 3]


def test_an_endless_input_is_read_one_window_ahead(service):
    numbers = count()
    outcomes = run_in_order(service, (Probe(number, []) for number in numbers), 8)
    assert [int(outcome.data) for outcome in islice(outcomes, 50)] == list(range(50))
    outcomes.close()
    assert next(numbers) <= pipeline._WINDOW_LINES + 1


def test_no_more_than_the_limit_are_in_flight(service):
    log = []
    assert len(list(run_in_order(service, [Probe(n, log) for n in range(200)], 3))) == 200
    assert max(accumulate(log)) <= 3


@pytest.mark.parametrize(
    ("line", "together"),
    [
        ({"completion": {"prompt": "a", "n": 8, "max_tokens": 100, "logprobs": 500}}, 3),
        ({"completion": {"prompt": ["a"] * 900, "max_tokens": 500}}, 2),
        ({"completion": {"prompt": "a b " * 2000, "logprobs": 500}}, 1),
        ({"request": {"messages": [], "n": 100, "top_logprobs": 20}}, 1),
        ({"request": {"messages": [], "top_logprobs": 5}}, 128),
    ],
)
def test_fewer_lines_run_at_once_when_their_replies_are_large(service, line, together):
    work = read_request(Line(1, json.dumps(line).encode()), service.options, timings=False)
    assert min(max(pipeline.RUNNING_MEMORY // work.memory, 1), 128) == together
    log = []
    probes = [Probe(number, log) for number in range(20)]
    for probe in probes:
        probe.memory = work.memory
    assert len(list(run_in_order(service, probes, 128))) == 20
    assert max(accumulate(log)) <= together


def test_a_line_that_is_crowded_out_runs_again_among_fewer(service, monkeypatch):
    monkeypatch.setattr(
        pipeline._InFlight, "advance", only_when_waiting(pipeline._InFlight.advance)
    )
    log = []
    outcomes = run_in_order(service, [Crowded(number, log) for number in range(200)], 128)
    assert [int(outcome.data) for outcome in outcomes] == list(range(200))
    assert 0 < log.count(0) < 20


def only_when_waiting(advance):
    """Lines then pile up, however quick the engine is."""
    return lambda flight, wait: wait and advance(flight, wait=True)


def test_a_line_that_never_gets_memory_stops_the_run(service, monkeypatch):
    monkeypatch.setattr(Crowded, "room", 0)
    monkeypatch.setattr(retries, "_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_RETRY_SECONDS", 0.05)
    with pytest.raises(LoadError, match="memory is full"):
        next(run_in_order(service, [Crowded(0, [])], 4))


def test_results_that_wait_for_their_turn_are_bounded(service, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_BYTES", 1000)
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
