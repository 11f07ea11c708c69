"""Branches, waves and drafts change the work that is done, and never the choices."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._engine.jobs.drafts import look_up
from logitd._engine.jobs.generation import Outputs
from logitd._engine.sampling import Adjustments, Shaping
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import EntryBudget
from tests.support.engine import ids, random_ids, running_engine, sample, score, start_sampling

PROMPT = [5, 6, 7, 5, 6, 7, 5, 6]
# Few likely tokens make text that repeats itself, and so drafts that hold and drafts that fail.
REPETITIVE = Adjustments({5: 12.0, 6: 12.0, 7: 12.0})


@given(
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    adjustments=st.sampled_from([Adjustments(), REPETITIVE, Adjustments(frequency_penalty=-1)]),
    n=st.sampled_from([1, 2, 7]),
    seed=st.integers(0, 99),
    stream=st.booleans(),
    slots=st.sampled_from([48, 4096]),
)
def test_drafts_streaming_and_eviction_change_no_bit(
    tiny_model, temperature, adjustments, n, seed, stream, slots
):
    settings = {"max_tokens": 40, "n": n, "seed": seed, "logprobs": 2, "adjustments": adjustments}
    settings["shaping"] = Shaping(temperature)
    with running_engine(tiny_model, draft=False) as engine:
        expected = sample(engine, tiny_model, PROMPT, **settings)
        assert engine.stats()["tokens_drafted"] == 0
    with running_engine(tiny_model, slots=slots) as engine:
        for _ in ("cold", "warm"):
            assert sample(engine, tiny_model, PROMPT, stream=stream, **settings) == expected


def test_drafts_are_both_accepted_and_rejected(tiny_model):
    with running_engine(tiny_model) as engine:
        sample(engine, tiny_model, PROMPT, max_tokens=200, adjustments=REPETITIVE)
        stats = engine.stats()
    assert 10 < stats["drafts_accepted"] < stats["tokens_drafted"]


def test_a_repeated_request_is_drafted_from_the_tree(tiny_model):
    with running_engine(tiny_model) as engine:
        sample(engine, tiny_model, [9], max_tokens=60, ignore_eos=True)
        before = engine.stats()
        sample(engine, tiny_model, [9], max_tokens=60, ignore_eos=True)
        after = engine.stats()
    assert after["tokens_computed"] == before["tokens_computed"]
    assert after["drafts_accepted"] - before["drafts_accepted"] > 45


def test_look_up_matches_whole_tokens_only():
    assert look_up(ids([1, 2, 3, 4, 5, 9, 1, 2, 3]), 2, 0) == [4, 5]
    assert look_up(ids([1, 2, 3, 4, 5, 9, 1, 2, 3]), 2, 1) == []
    # The bytes of 1, 1, 1 also occur, off by one, within 256, 256, 256, 256.
    assert look_up(ids([256, 256, 256, 256, 9, 1, 1, 1]), 2, 0) == []


def test_many_choices_go_in_waves_and_compute_each_history_once(tiny_model):
    prompt, settings = random_ids(20), {"max_tokens": 4, "logprobs": 0, "ignore_eos": True}
    with running_engine(tiny_model, slots=20_000, draft=False) as engine:
        many = sample(engine, tiny_model, prompt, n=3000, **settings)
        histories = {tokens[:i] for tokens, _ in many for i in (1, 2, 3)}
        assert engine.stats()["tokens_computed"] == len(prompt) + len(histories)
    with running_engine(tiny_model, slots=24) as engine:
        assert sample(engine, tiny_model, prompt, n=200, **settings) == many[:200]
        tokens, entries = many[2999]
        scored = score(engine, [[*prompt, *tokens]], start=len(prompt))[0]
    assert scored.logprobs.tolist() == [entry.logprob for entry in entries]


@pytest.mark.parametrize("aggregate", [False, True])
def test_entries_are_counted_exactly_as_they_are_produced(tiny_model, aggregate):
    settings = {"max_tokens": 3, "n": 500, "logprobs": 2, "aggregate": aggregate}
    with running_engine(tiny_model) as engine:

        def run(limit):
            given = {"shaping": Shaping(0.3), "budget": EntryBudget(limit)}
            future, outputs = start_sampling(engine, tiny_model, PROMPT, **given, **settings)
            future.result()
            return [
                row
                for each in outputs
                for row in (each.rows() if type(each) is Outputs else [each])
            ]

        sequences = [output.tokens for output in run(10**9) for _ in output.choices]
        entries = 3 * sum(map(len, set(sequences) if aggregate else sequences))
        run(entries)
        with pytest.raises(RequestError, match="max-entries"):
            run(entries - 1)
