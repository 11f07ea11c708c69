"""What every family of the cpu backend must do: be right, and give the same bits."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logitd
from logitd._backends.cpu.backend import CpuBackend
from logitd._engine.jobs.score import ScoreJob
from logitd._engine.sampling import Shaping
from logitd._models.families import FAMILIES
from logitd._models.loading.locate import locate
from logitd._models.source import ModelSource
from tests.backends.agreement import assert_agrees_with_transformers
from tests.backends.family_cases import CASES, PINNED
from tests.support.bits import short_hash
from tests.support.engine import (
    bits,
    by_choice,
    random_ids,
    running_engine,
    sample,
    score,
    start_sampling,
)

TRUNK = random_ids(90).tolist()
FORKS = [TRUNK[:kept] + [4, 5, 3][:added] for kept in (88, 1, 65, 17, 64) for added in (3, 1)]
# Its ending has occurred before, so tokens are drafted. A second run drafts from the tree.
PROMPT = TRUNK[:12] * 2
SAMPLINGS = [
    {"n": 6, "seed": 1, "shaping": Shaping(top_k=3)},
    {"seed": 2, "shaping": Shaping(temperature=2)},
    {"shaping": Shaping(temperature=0)},
]
DRAWN = {"max_tokens": 10, "logprobs": 2, "ignore_eos": True}

DTYPES = ("float32", "int16", "int8")

each_family = pytest.mark.parametrize("name", CASES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def pinned(name, dtype):
    return PINNED[name][DTYPES.index(dtype)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: CASES[name].write(tmp_path_factory.mktemp(name)))


def open_cpu(model, dtype, threads=1):
    return CpuBackend(ModelSource(locate(model, None)), threads, dtype=dtype)


@functools.cache
def alone(model, dtype):
    """Each path and each sampling in an engine of its own, on one thread and with no drafts."""
    backend = open_cpu(model, dtype)
    backend.close = lambda: None

    def fresh(work):
        with running_engine(model, backend=backend, draft=False) as engine:
            return work(engine)

    return (
        [fresh(lambda engine, path=path: bits(score(engine, [path])[0])) for path in FORKS],
        [fresh(lambda e, how=how: sample(e, model, PROMPT, **DRAWN, **how)) for how in SAMPLINGS],
    )


def assert_same_bits_in_a_crowd(
    model, order, group, dtype="float32", threads=1, opener=open_cpu, **options
):
    scored, sampled = alone(model, dtype)
    with running_engine(model, backend=opener(model, dtype, threads), **options) as engine:
        rival = engine.submit(ScoreJob(random_ids(80, 1), 1, 3, lambda _: None))
        running = [start_sampling(engine, model, PROMPT, **DRAWN, **how) for how in SAMPLINGS]
        for first in range(0, len(order), group):
            chosen = order[first : first + group]
            found = score(engine, [FORKS[index] for index in chosen])
            assert [bits(scores) for scores in found] == [scored[index] for index in chosen]
        rival.result()
        for (future, outputs), expected in zip(running, sampled, strict=True):
            future.result()
            assert by_choice(outputs) == expected
        for how, expected in zip(SAMPLINGS, sampled, strict=True):
            for _ in range(2):
                assert sample(engine, model, PROMPT, **DRAWN, **how) == expected
        return engine.stats()


def test_every_family_is_in_the_suite():
    assert {case.model_type for case in CASES.values()} == set(FAMILIES)


@each_family
def test_agrees_with_transformers(name, folder_of):
    assert_agrees_with_transformers(folder_of(name))


@each_family
def test_integers_come_near_float32(name, folder_of):
    def rows(dtype):
        with logitd.load(folder_of(name), backend="cpu", dtype=dtype, cache_memory="16MB") as lm:
            return lm.logprobs(TRUNK)

    exact, *others = map(rows, DTYPES)
    # The median, as a router may choose another expert for a few tokens.
    wide, narrow = (np.median(np.abs(each - exact)) / exact.std() for each in others)
    assert 0 < wide < 1e-3
    # So may an index another block, and here it has only a few.
    assert wide < narrow < (0.15 if "indexer_budget" in CASES[name].config else 0.1)


@each_family
@each_dtype
def test_pinned_hash(name, dtype, folder_of):
    assert short_hash(folder_of(name), dtype) == pinned(name, dtype)


@each_family
@each_dtype
def test_a_draft_model_moves_no_pinned_hash(name, dtype, folder_of):
    assert short_hash(folder_of(name), dtype, draft_model=folder_of(name)) == pinned(name, dtype)


def test_every_other_build_that_runs_here_gives_the_pinned_hashes(folder_of):
    code = "import sys, logitd._native as n; print(n.instruction_set())\n"
    code += "from tests.support.bits import short_hash\n"
    code += f"print(*(short_hash(m, dtype) for m in sys.argv[1:] for dtype in {DTYPES}))"

    def run(isa):
        command = [sys.executable, "-c", code, *map(folder_of, CASES)]
        where = {"env": os.environ | {"LOGITD_ISA": isa}, "cwd": Path(__file__).parents[2]}
        return subprocess.run(command, **where, capture_output=True, text=True, check=False)

    builds = run("none").stderr.rpartition("on this machine: ")[2].strip(".\n").split(", ")
    assert builds[-1] == "portable"
    expected = [pinned(name, dtype) for name in CASES for dtype in DTYPES]
    for isa in builds[1:]:
        assert run(isa).stdout.split() == [isa, *expected]


@each_family
@each_dtype
def test_same_bits_across_order_threads_eviction_and_drafts(name, dtype, folder_of):
    order = list(reversed(range(len(FORKS))))
    stats = assert_same_bits_in_a_crowd(
        folder_of(name), order, 4, dtype, threads=3, batch_tokens=13, slots=100, states=5
    )
    assert stats["cache_used"] == stats["cache_capacity"]
    assert 0 < stats["drafts_accepted"] < stats["tokens_drafted"]


@pytest.mark.slow
@each_family
@settings(max_examples=15)
@given(
    order=st.permutations(range(len(FORKS))),
    group=st.integers(1, len(FORKS)),
    dtype=st.sampled_from(DTYPES),
    threads=st.integers(1, 5),
    batch_tokens=st.sampled_from([1, 2, 5, 16, 96, 500]),
    slots=st.sampled_from([90, 130, 4096]),
    states=st.sampled_from([1, 2, 5, 40]),
    draft=st.booleans(),
)
def test_same_bits_in_any_crowd(name, folder_of, order, group, **options):
    assert_same_bits_in_a_crowd(folder_of(name), order, group, **options)
