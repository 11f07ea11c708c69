import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from logitd._engine.budget import account as accounts
from logitd._engine.budget.account import Budget
from logitd._protocol.errors import RequestError
from tests.support.server import wait_for

MB = 10**6


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def work(account, *steps):
    with account.working():
        for step in steps:
            step()


def test_long_work_takes_turns_and_short_work_needs_none(threads, monkeypatch):
    monkeypatch.setattr(accounts, "SLICE_SECONDS", 60)
    budget, began, release, log = Budget(100 * MB), threading.Event(), threading.Event(), []
    first, second, short = budget.open(), budget.open(), budget.open()
    first.take(10 * MB)
    second.take(10 * MB)
    running = threads.submit(
        work, first, began.set, release.wait, first.pace, lambda: log.append(1)
    )
    began.wait()
    waiting = threads.submit(work, second, lambda: log.append(2))
    work(short, short.pace, lambda: log.append("short"))
    wait_for(lambda: second._called)
    monkeypatch.setattr(accounts, "SLICE_SECONDS", 0)
    release.set()
    running.result(), waiting.result()
    assert log == ["short", 2, 1]


@pytest.mark.parametrize("size", [10 * MB, 80 * MB], ids=["a turn", "memory"])
def test_cancelling_ends_a_wait_for(threads, size):
    budget = Budget(100 * MB)
    holder, waiter = budget.open(), budget.open()
    holder.take(10 * MB)
    with holder.working():
        waiting = threads.submit(work, waiter, lambda: waiter.take(size))
        wait_for(lambda: waiter._called or budget.memory.contended)
        waiter.cancel()
        with pytest.raises(RequestError, match="cancelled"):
            waiting.result(30)
    holder.close(), waiter.close()
    assert budget.memory.used == 0


def test_a_wait_for_memory_gives_up_its_turn(threads):
    budget = Budget(100 * MB)
    holder, waiter = budget.open(), budget.open()
    holder.take(40 * MB)
    waiter.take(10 * MB)
    waiting = threads.submit(work, waiter, lambda: waiter.take(60 * MB))
    wait_for(lambda: budget.memory.contended)
    work(holder, lambda: holder.give_back(40 * MB))
    waiting.result(30)
    assert 70 * MB <= budget.memory.used < 71 * MB


@pytest.mark.parametrize(("lasts", "rested"), [(0.3, 0.3), (60, 2.0)])
def test_after_a_long_step_short_requests_get_a_while_to_finish(monkeypatch, lasts, rested):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds
        if clock.now >= 101 + lasts:
            short.close()

    clock.sleep = sleep
    monkeypatch.setattr(accounts, "time", clock)
    budget = Budget(100 * MB)
    long, short = budget.open(), budget.open()
    long.take(10 * MB)
    work(long, lambda: sleep(1))
    assert clock.now == pytest.approx(101 + rested, abs=0.03)
