"""A Python sampler runs on a thread of its own: how it raises, blocks and is stopped."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import logitd
from logitd._engine.jobs import threaded
from tests.samplers.support import PROMPT, complete, ids, load, program_threads
from tests.serving.helpers import HELLO, refusal
from tests.support.samplers import sampler
from tests.support.server import wait_for


class Calling(logitd.Program):
    """The program that does what a function does."""

    def __init__(self, function):
        self.function = function

    def step(self, rows, context):
        for row in rows:
            yield row.emit() if row.ended else row.sample(self.function(row.ids, row.logprobs))


class Stalled:
    def __init__(self):
        self.calls, self.entered, self.go_on = 0, threading.Event(), threading.Event()

    def __call__(self, _, logprobs):
        self.calls += 1
        self.entered.set()
        self.go_on.wait()
        return logprobs


@pytest.fixture
def stalled():
    stalled = Stalled()
    yield stalled
    stalled.go_on.set()


either_kind = pytest.mark.parametrize("kind", [lambda f: f, Calling], ids=["function", "program"])


@either_kind
@pytest.mark.parametrize("error", [ValueError, SystemExit, logitd.RequestError])
def test_an_exception_reaches_the_caller_as_itself(lm, caplog, kind, error):
    def faulty(ids, logprobs):
        if len(ids) < 2:
            return logprobs
        try:
            return {}["key"]
        except KeyError:
            raised.append(error("mine"))
            raise raised[-1]  # noqa: B904 - the context is under test

    async def awaited(**body):
        try:
            await lm.aio.complete(**body)
        except BaseException as caught:
            return caught

    def through_aio(**body):
        raise asyncio.run(awaited(**body))

    body = {"sampler": kind(faulty), "ignore_eos": True, "n": 2}
    for call in [
        lambda: lm.complete(prompt=["a", "b", "c"], **body),
        lambda: lm.chat(messages=HELLO, **body),
        lambda: list(lm.stream(prompt="a", **body)),
        lambda: through_aio(prompt="a", **body),
    ]:
        raised = []
        with pytest.raises(error) as caught:
            call()
        assert [caught.value] == raised
        assert traceback.extract_tb(caught.tb)[-1].name == "faulty"
        assert isinstance(caught.value.__context__, KeyError)
    assert not caplog.records


@either_kind
def test_a_stalled_sampler_holds_up_only_its_own_request(lm, stalled, monkeypatch, kind):
    # Running out of patience would hide a wait for the lock.
    monkeypatch.setattr(threaded, "_LOCK_TIMEOUT", 600)
    others = [{}, {"num_beams": 2}, {"sampler_wasm": sampler()}, {"sampler": lambda _, row: row}]
    with ThreadPoolExecutor() as pool:
        try:
            slow = pool.submit(complete, lm, sampler=kind(stalled))
            assert stalled.entered.wait(60)
            for body in others:
                assert pool.submit(complete, lm, **body).result(60).choices
            assert not slow.done()
        finally:
            stalled.go_on.set()
    assert ids(slow.result()) == ids(complete(lm))


@either_kind
def test_a_sampler_may_call_the_model(lm, kind):
    def greedy(ids, logprobs):
        inner = complete(lm, prompt=prompt + ids, temperature=0, sampler=lambda _, row: row)
        logprobs[inner.choices[0].token_ids[0]] += 1000
        return logprobs

    prompt = lm.tokenize(PROMPT)
    assert ids(complete(lm, sampler=kind(greedy), n=2)) == ids(complete(lm, temperature=0, n=2))


@either_kind
def test_one_requests_calls_never_overlap(lm, kind):
    alone = threading.Lock()

    def not_thread_safe(_, logprobs):
        assert alone.acquire(blocking=False)
        time.sleep(0.002)
        alone.release()
        return logprobs

    body = {"prompt": list("abcdef"), "max_tokens": 4}
    assert ids(complete(lm, **body, sampler=kind(not_thread_safe))) == ids(complete(lm, **body))


def test_ctrl_c_returns_at_once_and_no_further_call_begins(lm, stalled):
    main, heard = threading.get_ident(), threading.Event()

    def press():
        assert stalled.entered.wait(60)
        wait_for(lambda: sys._current_frames()[main].f_code.co_name == "wait")
        # Python sleeps through a signal that comes just as it begins to wait.
        while not heard.wait(0.02):
            signal.pthread_kill(main, signal.SIGINT)

    def hear(*_):
        if not heard.is_set():
            heard.set()
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, hear)
    with ThreadPoolExecutor() as pool:
        pool.submit(press)
        with pytest.raises(KeyboardInterrupt):
            complete(lm, prompt=["a", "b"], n=5, sampler=stalled)
    signal.signal(signal.SIGINT, previous)
    assert complete(lm).choices
    stalled.go_on.set()
    wait_for(lambda: not program_threads())
    assert stalled.calls == 1


def test_closing_the_model_does_not_wait_for_a_sampler(tiny_model, stalled):
    with ThreadPoolExecutor() as pool, load(tiny_model) as lm:
        failed = pool.submit(refusal, complete, lm, sampler=stalled)
        assert stalled.entered.wait(60)
    assert failed.result().status == 503


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a thread has no priority.")
def test_a_busy_sampler_keeps_its_priority_as_it_holds_the_gil(lm):
    def busy(_, logprobs):
        until = time.thread_time() + 2 * threaded.SLOW_CALL
        while time.thread_time() < until:
            pass
        complete(lm)  # The engine looks at slow threads when it has other work.
        assert os.getpriority(os.PRIO_PROCESS, threading.get_native_id()) == usual
        return logprobs

    usual = os.getpriority(os.PRIO_PROCESS, 0)
    complete(lm, sampler=busy, max_tokens=1)


ABANDONS = """
import sys, threading, logitd

entered = threading.Event()

def endless(ids, logprobs):
    if ids:
        entered.set()
        while True:
            logprobs += 0
    return logprobs

lm = logitd.load(sys.argv[1], threads=1, cache_memory="4MB")
stream = lm.stream(prompt="a", sampler=endless, ignore_eos=True, logprobs=0)
next(stream)
entered.wait()
"""


@pytest.mark.slow
def test_the_interpreter_exits_past_a_sampler_that_never_returns(tiny_model):
    command = [sys.executable, "-c", ABANDONS, str(tiny_model)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
