"""The budget's rules, with no threads: each claim is made by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._engine.budget.memory import MemoryBudget
from logitd._protocol.errors import RequestError

LIMIT = 80_000


class Claimant:
    def __init__(self, budget, holder=None):
        self.budget, self.woken = budget, 0
        self.lease = budget.open(holder)

    def ask(self, size):
        return self.budget.resize(self.lease, size, self.wake)

    def wake(self):
        self.woken += 1

    def refusal(self, size):
        with pytest.raises(RequestError, match="--request-memory") as caught:
            self.ask(size)
        return caught.value.status, caught.value.code

    def leave(self):
        self.budget.release(self.lease)


@pytest.fixture
def budget():
    return MemoryBudget(LIMIT)


def test_a_claim_waits_until_there_is_room(budget):
    first, second = Claimant(budget), Claimant(budget)
    assert first.ask(50_000)
    assert not second.ask(50_000)
    assert (budget.used, budget.contended, second.woken) == (50_000, True, 0)
    first.leave()
    assert (budget.used, budget.contended, second.woken) == (50_000, False, 1)
    assert second.ask(50_000)


def test_a_small_request_gets_in_however_larger_ones_fill_the_budget(budget):
    for size in (70_000, 2_000, 500):
        while Claimant(budget).ask(size):
            pass
    assert Claimant(budget).ask(100)


def test_what_can_never_fit_is_refused_at_once(budget):
    assert Claimant(budget).ask(10)
    assert Claimant(budget).refusal(70_001) == (413, "memory_limit")
    assert not budget.contended


def test_newcomers_cannot_keep_a_large_claim_waiting(budget):
    running, large, newcomer = Claimant(budget), Claimant(budget), Claimant(budget)
    assert running.ask(20_000)
    assert not large.ask(60_000)
    assert not newcomer.ask(20_000)
    assert running.ask(30_000), "one that is under way must be able to finish"
    running.leave()
    assert large.ask(60_000)
    assert not newcomer.ask(20_000)


def test_the_youngest_gives_way_in_a_deadlock_even_while_others_run(budget):
    older, younger, bystander = Claimant(budget), Claimant(budget), Claimant(budget)
    assert older.ask(30_000)
    assert younger.ask(30_000)
    assert bystander.ask(100)
    assert not younger.ask(50_000)
    assert not older.ask(50_000)
    assert younger.woken == 1
    assert younger.refusal(50_000) == (429, "memory_full")
    younger.leave()
    assert older.ask(50_000)


def test_a_part_waits_for_the_other_parts_of_its_request(budget):
    request = Claimant(budget)
    first, second = (Claimant(budget, request.lease.holder) for _ in range(2))
    assert first.ask(40_000)
    assert not second.ask(40_000)
    assert request.ask(4_000), "its reply can still grow"
    first.leave()
    assert second.ask(40_000)


def test_slow_steps_leave_room_for_a_quick_one(budget):
    def step(slow):
        part = Claimant(budget, Claimant(budget).lease.holder)
        part.lease.slow = slow
        return part, part.ask(20_000)

    (first, _), _, (third, granted) = step(True), step(True), step(True)
    assert (granted, budget.used) == (False, 40_000)
    quick, granted = step(False)
    assert granted
    quick.leave()
    first.leave()
    assert third.ask(20_000)


@settings(max_examples=300)
@given(
    plans=st.lists(st.lists(st.integers(1, 75_000), min_size=1, max_size=4), max_size=8),
    order=st.randoms(),
)
def test_in_any_order_the_limit_holds_and_every_request_ends(plans, order):
    budget = MemoryBudget(LIMIT)
    requests = {Claimant(budget): (plan.copy(), max(plan)) for plan in plans}
    asleep = {}
    while requests:
        awake = [one for one in requests if asleep.get(one) != one.woken]
        assert awake, "all wait, and nobody will wake them"
        one = order.choice(awake)
        sizes, largest = requests[one]
        asleep.pop(one, None)
        woken = one.woken
        try:
            if one.ask(sizes[0]):
                sizes.pop(0)
            else:
                asleep[one] = woken
        except RequestError as error:
            assert largest > 70_000 if error.status == 413 else len(requests) > 1  # noqa: PT017
            sizes.clear()
        assert budget.used == sum(other.lease.size for other in requests) <= LIMIT
        if not sizes:
            one.leave()
            del requests[one]
    assert budget.used == 0
