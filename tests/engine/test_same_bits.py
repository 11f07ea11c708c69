"""A logprob depends on the tokens before it, and on nothing else."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._backends.exact import KERNEL_VERSIONS
from logitd._backends.readouts import Measures
from logitd._engine import batch
from logitd._engine.jobs.score import ScoreJob
from logitd._engine.sampling import Adjustments, Shaping, shape_all
from tests.support.engine import bits, ids, random_ids, running_engine, sample, score
from tests.support.tiny import write_llama

# A change here must come with a new name in `KERNEL_VERSIONS`, so that fingerprints change too.
PINNED = ("cpu-1", "993a4b1665334123")
PINNED_MEASURES = "82df3514d44f7ef8"

TRUNK = random_ids(300).tolist()
forks = st.builds(
    lambda kept, tail: TRUNK[:kept] + tail,
    st.sampled_from([1, 2, 17, 64, 65, 290]),
    st.lists(st.integers(3, 5), min_size=1, max_size=9),
)


@pytest.fixture(scope="module", params=["full", "windowed"])
def model(request, tmp_path_factory):
    windowed = {"model_type": "mistral", "sliding_window": 37, "num_key_value_heads": 1}
    wide_heads = {"hidden_size": 144, "num_attention_heads": 3, "num_key_value_heads": 3}
    config = wide_heads | (windowed if request.param == "windowed" else {})
    return write_llama(tmp_path_factory.mktemp("model"), **config)


@functools.cache
def alone(model, path, k):
    with running_engine(model) as engine:
        return bits(score(engine, [path], k)[0])


@settings(max_examples=15)
@given(
    requests=st.lists(st.lists(forks, min_size=1, max_size=4), min_size=1, max_size=4),
    threads=st.integers(1, 5),
    batch_tokens=st.sampled_from([1, 2, 5, 16, 96, 500]),
    slots=st.sampled_from([299, 310, 4096]),
    k=st.sampled_from([0, 3, 30]),
)
def test_across_order_grouping_threads_and_eviction(
    model, requests, threads, batch_tokens, slots, k
):
    with running_engine(model, threads=threads, batch_tokens=batch_tokens, slots=slots) as engine:
        rival = engine.submit(ScoreJob(random_ids(200, 1), 1, k, lambda _: None))
        for paths in requests:
            found = [bits(scores) for scores in score(engine, paths, k)]
            assert found == [alone(model, tuple(path), k) for path in paths]
        rival.result()


def digest(model):
    drawn = {
        "n": 5,
        "seed": 1,
        "max_tokens": 12,
        "logprobs": 3,
        "processed_logprobs": True,
        "shaping": Shaping(temperature=0.7, top_k=200, top_p=0.9, min_p=0.01),
        "adjustments": Adjustments({7: 2.5}, 0.3, 0.2, 1.3),
    }
    with running_engine(model, threads=2) as engine:
        data = bits(score(engine, [TRUNK], 25)[0])
        choices = sample(engine, model, ids(TRUNK[:9]), **drawn)
    # The hash is of the fields that an entry had when it was pinned.
    data += repr(choices).replace(", measures=None", "").encode()
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.parametrize("processed", [False, True])
def test_rows_shaped_on_the_pool_give_the_draws_of_one_thread(tiny_model, processed, monkeypatch):
    drawn = {
        "n": 40,
        "seed": 3,
        "max_tokens": 6,
        "min_tokens": 3,
        "logprobs": 2,
        "processed_logprobs": processed,
        "shaping": Shaping(temperature=1.3, top_p=0.95),
        "adjustments": Adjustments({7: 2.5}, 0.3, 0.2, 1.3),
    }
    together = []
    monkeypatch.setattr(
        batch, "shape_all", lambda rows, pool: together.append(len(rows)) or shape_all(rows, pool)
    )
    with running_engine(tiny_model, threads=1) as engine:
        expected = sample(engine, tiny_model, TRUNK[:9], **drawn)
    assert not together
    with running_engine(tiny_model, threads=3) as engine:
        assert sample(engine, tiny_model, TRUNK[:9], **drawn) == expected
    assert max(together) > 8


def measures_digest(model):
    measures = Measures(ids([7, 0]), [ids(range(0, 400, 3)), ids([5])])
    found = []
    with running_engine(model, threads=2) as engine:
        engine.submit(ScoreJob(ids(TRUNK[:40]), 1, 0, found.append, measures=measures)).result()
    return hashlib.sha256(bits(found[0])).hexdigest()[:16]


def test_the_numerics_are_pinned(tiny_model):
    assert (KERNEL_VERSIONS["float32"], digest(tiny_model)) == PINNED
    assert measures_digest(tiny_model) == PINNED_MEASURES


def run_with_isa(isa, code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"LOGITD_ISA": isa},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_the_portable_build_agrees(model):
    code = f"import sys, {__name__} as t, logitd._native as n\n"
    code += "print(n.instruction_set(), t.digest(sys.argv[1]), t.measures_digest(sys.argv[1]))"
    found = run_with_isa("portable", code, model).stdout.split()
    assert found == ["portable", digest(model), measures_digest(model)]


def test_an_unknown_instruction_set_is_refused(tiny_model):
    code = "import sys, logitd; logitd.load(sys.argv[1], backend='cpu')"
    assert "LOGITD_ISA must be one of" in run_with_isa("mmx", code, tiny_model).stderr
