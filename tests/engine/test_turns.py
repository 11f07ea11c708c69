"""No job waits for ever behind long ones: for the cache, for a place, or for the loop's thread."""

import itertools

import pytest

from logitd._engine import answers, loop, scheduler
from logitd._engine.job import Job, NextQuery
from logitd._engine.jobs.branch import SamplingRules
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.sample import SampleJob
from logitd._engine.jobs.score import ScoreJob
from tests.engine.test_loop import hold, record
from tests.support.engine import (
    bits,
    by_choice,
    cpu_backend,
    ids,
    random_ids,
    running_engine,
    sample,
    score,
    start_sampling,
    tokenizer_of,
)
from tests.support.server import wait_for

WIDE = {"n": 300, "max_tokens": 400, "ignore_eos": True}


@pytest.mark.parametrize("fair", [True, False])
def test_a_long_prompt_gets_its_turn_in_a_cache_that_a_wide_job_fills(tiny_model, fair):
    prompt, found = random_ids(500), []
    with running_engine(tiny_model, slots=512, fair=fair) as engine:
        wide, _ = start_sampling(engine, tiny_model, [5, 6], **WIDE | {"n": 300 if fair else 20})
        wait_for(lambda: engine.stats()["tokens_computed"] > 600)
        ended_first = []
        long = engine.submit(ScoreJob(prompt, 1, 3, found.append))
        long.add_done_callback(lambda _: ended_first.append(not wide.done()))
        assert wait_for(lambda: ended_first) == [fair]
        wide.cancel()
        assert bits(found[0]) == bits(score(engine, [prompt])[0])


def test_a_request_gets_its_turn_behind_more_streams_than_run_at_once(tiny_model, monkeypatch):
    monkeypatch.setattr(loop, "MOST_RUNNING", 8)
    with running_engine(tiny_model, draft=False) as engine:
        release = hold(engine)
        settings = {"max_tokens": 300, "ignore_eos": True, "stream": True}
        streams = [
            start_sampling(engine, tiny_model, [5, 6], seed=s, **settings) for s in range(12)
        ]
        short, _ = start_sampling(engine, tiny_model, [7, 8], max_tokens=4)
        sent = []
        short.add_done_callback(lambda _: sent.extend(len(outputs) for _, outputs in streams))
        release()
        assert max(wait_for(lambda: sent)) < 20
        for future, _ in streams:
            future.result()
        assert by_choice(streams[3][1]) == sample(engine, tiny_model, [5, 6], seed=3, **settings)


def test_taking_turns_recomputes_a_bounded_share(tiny_model):
    def tokens_computed(fair):
        with running_engine(tiny_model, slots=300, fair=fair, draft=False) as engine:
            release = hold(engine)
            settings = {"max_tokens": 100, "ignore_eos": True}
            jobs = [
                start_sampling(engine, tiny_model, random_ids(100, s), **settings)[0]
                for s in range(30)
            ]
            release()
            for future in jobs:
                future.result()
            return engine.stats()["tokens_computed"]

    assert tokens_computed(True) < 1.4 * tokens_computed(False)


class Ponderer(Job):
    """Asks many things at once, and moves the clock on by a second for each answer."""

    def __init__(self, clock):
        self.answers = 0
        self._clock = clock

    @property
    def done(self):
        return self.answers >= 30

    def queries(self, spare_tokens):
        return [NextQuery(tokens=ids([9, t]), k=1, answer=self._ponder) for t in range(10, 40)]

    def _ponder(self, _):
        self.answers += 1
        self._clock.append(1)


@pytest.fixture
def seconds(monkeypatch):
    """What is appended to it moves the engine's clock on."""
    seconds, ticks = [], itertools.count()
    clock = type("Clock", (), {"perf_counter": lambda: sum(seconds) + next(ticks) * 1e-6})
    for module in loop, answers:
        monkeypatch.setattr(module, "time", clock)
    return seconds


def test_jobs_that_are_slow_to_steer_still_get_their_tokens(tiny_model, seconds, monkeypatch):
    def steer_slowly(*_):
        seconds.append(1)
        assert len(seconds) < 100

    monkeypatch.setattr(SamplingRules, "steer", steer_slowly)
    with running_engine(tiny_model, threads=2, draft=False) as engine:
        release = hold(engine)
        body = {"max_tokens": 4, "ignore_eos": True}
        jobs = [start_sampling(engine, tiny_model, [7, last], **body)[0] for last in (8, 9, 10)]
        release()
        for job in jobs:
            job.result()
    assert len(seconds) == 12


def test_a_job_that_is_slow_to_take_its_answers_holds_up_no_other(tiny_model, seconds):
    with running_engine(tiny_model, draft=False) as engine:
        release = hold(engine)
        slow, waited = Ponderer(seconds), []
        pondering = engine.submit(slow)
        short, _ = start_sampling(engine, tiny_model, [7, 8], max_tokens=4, ignore_eos=True)
        short.add_done_callback(lambda _: waited.append(slow.answers))
        release()
        pondering.result()
    assert waited[0] <= 5


def test_whole_rows_are_bounded_in_a_batch_and_leave_room_for_a_new_prompt(tiny_model, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_DENSE_BYTES", 0)
    backend = cpu_backend(tiny_model)
    dense = record(backend, "empty_rows", int)
    with running_engine(tiny_model, backend=backend, slots=100_000) as engine:
        wide = [start_sampling(engine, tiny_model, [5, s], **WIDE)[0] for s in range(8)]
        wait_for(lambda: len(dense) > 5)
        release = hold(engine)
        batches, before = [], len(dense)
        short, _ = start_sampling(engine, tiny_model, [7, 8], max_tokens=4, ignore_eos=True)
        short.add_done_callback(lambda _: batches.append(len(dense) - before))
        release()
        assert wait_for(lambda: batches)[0] <= 5
        assert all(future.cancel() for future in wide)
    assert 96 <= max(dense) <= 2 * 96


def test_a_brief_job_is_not_held_up_by_a_crowd_that_comes_with_it(tiny_model, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_DENSE_BYTES", 0)
    backend = cpu_backend(tiny_model)
    batches = record(backend, "forward", len)
    with running_engine(tiny_model, backend=backend, draft=False) as engine:
        release = hold(engine)
        settings = {"max_tokens": 400, "ignore_eos": True}
        crowd = [start_sampling(engine, tiny_model, [5, s], **settings)[0] for s in range(400)]
        job = SampleJob(
            Generation(
                prompt=ids([7, 8]), tokenizer=tokenizer_of(tiny_model), max_tokens=4, emit=id
            )
        )
        job.brief, taken = True, []
        engine.submit(job).add_done_callback(lambda _: taken.append(len(batches)))
        release()
        assert wait_for(lambda: taken)[0] <= 6
        assert max(batches[taken[0] - 3 : taken[0]]) <= 2 * (1 + backend.decode_tokens)
        assert all(future.cancel() for future in crowd)
