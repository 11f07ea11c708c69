"""Sharing, fairness and faults, seen from the jobs' side and the backend's."""

import threading

import pytest

from logitd._backends.readouts import Summary
from logitd._engine.job import Job
from logitd._engine.jobs.group import Group, prefix_order
from logitd._engine.jobs.score import ScoreJob
from logitd._protocol.errors import RequestError
from tests.support.engine import (
    bits,
    cpu_backend,
    ids,
    random_ids,
    running_engine,
    score,
    start_sampling,
)


class Gate(Job):
    """Keeps the engine's thread until it is opened, so that a test can queue jobs behind it."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    @property
    def done(self):
        return self.opened.is_set()

    def queries(self, spare_tokens):
        self.entered.set()
        self.opened.wait()
        return ()


def hold(engine):
    gate = Gate()
    engine.submit(gate)
    gate.entered.wait()
    return gate.opened.set


def record(backend, method, measure):
    calls, original = [], getattr(backend, method)

    def recorded(first, *rest):
        calls.append(measure(first, *rest))
        return original(first, *rest)

    setattr(backend, method, recorded)
    return calls


def new_rows(segments):
    return sum(len(segment.slots) - segment.start for segment in segments)


def summarised(slots, readouts):
    return len(slots) * any(isinstance(each, Summary) for _, each in readouts)


def long_scoring(prompts=6):
    return Group(ScoreJob(random_ids(500, s), 1, 0, lambda _: None) for s in range(prompts))


@pytest.mark.parametrize("slots", [4096, 130])
def test_each_distinct_token_is_computed_once_even_in_a_small_cache(tiny_model, slots):
    shots = random_ids(80).tolist()
    paths = [
        ids(shots + random_ids(20, question).tolist() + random_ids(6, 100 + option).tolist())
        for option in range(5)
        for question in range(1, 9)
    ]
    distinct = {tuple(path[:i]) for path in paths for i in range(1, len(path))}
    backend = cpu_backend(tiny_model)
    head_positions = record(backend, "read", summarised)
    with running_engine(tiny_model, backend=backend, slots=slots) as engine:
        score(engine, [paths[index] for index in prefix_order(paths)])
        stats = engine.stats()
        # No node is still held, so a path as long as the cache can take its place.
        length = min(slots, engine.max_context)
        score(engine, [random_ids(length + 1, 99)])
        assert engine.stats()["tokens_computed"] == stats["tokens_computed"] + length
    assert stats["tokens_computed"] == sum(head_positions) - length == len(distinct)
    assert stats["tokens_reused"] == sum(len(path) - 1 for path in paths) - len(distinct)
    assert stats["active"] == 0


def test_the_head_runs_only_where_a_logprob_is_wanted(tiny_model):
    backend, path = cpu_backend(tiny_model), random_ids(100)
    head_positions = record(backend, "read", summarised)
    with running_engine(tiny_model, backend=backend) as engine:
        tail = score(engine, [path], start=95)[0]
        assert sum(head_positions) == 5
        whole = score(engine, [path])[0]
        assert sum(head_positions) == engine.stats()["tokens_computed"] == 99
    assert tail.logprobs.tolist() == whole.logprobs[-5:].tolist()


def test_a_short_request_overtakes_a_long_one_in_small_batches(tiny_model):
    backend = cpu_backend(tiny_model)
    batches = record(backend, "forward", new_rows)
    with running_engine(tiny_model, backend=backend, batch_tokens=192, draft=False) as engine:
        release = hold(engine)
        long = engine.submit(long_scoring())
        short, _ = start_sampling(engine, tiny_model, [5, 6], max_tokens=10, ignore_eos=True)
        before_short_ended = []
        short.add_done_callback(lambda _: before_short_ended.extend(batches))
        release()
        long.result()
    assert len(before_short_ended) == 10
    assert before_short_ended[1:] == [backend.decode_tokens] * 9
    assert batches[10] == 192


def test_jobs_that_together_overflow_the_cache_all_finish(tiny_model):
    settings = {"max_tokens": 50, "n": 3, "ignore_eos": True}
    with running_engine(tiny_model, slots=64) as engine:
        jobs = [start_sampling(engine, tiny_model, random_ids(14, s), **settings) for s in range(6)]
        for future, outputs in jobs:
            future.result()
            assert [len(output.tokens) for output in outputs] == [50] * 3
        engine._cache.tree.check()


def test_cancelled_jobs_cost_nothing_more(tiny_model):
    with running_engine(tiny_model, max_active=2) as engine:
        release = hold(engine)
        futures = [engine.submit(long_scoring()) for _ in range(4)]
        assert engine.queued == 3
        assert all(future.cancel() for future in futures)
        release()
        score(engine, [[5, 6]])
        assert engine.stats()["tokens_computed"] == 1


def test_a_fault_in_one_job_spares_the_others(tiny_model):
    def fail(_):
        raise KeyError("in an answer")

    with running_engine(tiny_model) as engine:
        release = hold(engine)
        in_answer = engine.submit(ScoreJob(ids([5, 6]), 1, 0, fail))
        in_queries = engine.submit(Group(map(fail, [0])))
        sound = engine.submit(long_scoring(1))
        release()
        assert isinstance(in_answer.exception(), KeyError)
        assert isinstance(in_queries.exception(), KeyError)
        assert sound.exception() is None


def test_a_failed_batch_leaves_nothing_wrong_in_the_cache(tiny_model):
    with running_engine(tiny_model) as engine:
        expected = bits(score(engine, [[5, 6, 7]])[0])
    backend = cpu_backend(tiny_model)
    with running_engine(tiny_model, backend=backend) as engine:
        backend.forward = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            score(engine, [[5, 6, 7]])
        del backend.forward
        assert bits(score(engine, [[5, 6, 7]])[0]) == expected
        assert engine.failure is None


def test_when_the_engine_dies_every_job_hears_of_it(tiny_model):
    with running_engine(tiny_model) as engine:
        release = hold(engine)
        waiting = engine.submit(long_scoring())
        engine._scheduler = None
        release()
        assert waiting.exception().status == 503
        assert "AttributeError" in engine.failure
        with pytest.raises(RequestError, match="engine has stopped"):
            score(engine, [[5, 6]])
