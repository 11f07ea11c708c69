"""A hybrid shares prefixes through its recurrent states, and gives the same bits without them."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logitd
from logitd._engine.cache import plan_cache, token_bytes
from logitd._engine.job import Job, NextQuery
from logitd._engine.sampling import Adjustments, Shaping
from tests.backends.family_cases import CASES
from tests.support.engine import bits, cpu_backend, ids, random_ids, running_engine, sample, score
from tests.support.samplers import example
from tests.support.tiny import CORPUS, write_byte_level_tokenizer

# As Qwen3.5's does, it opens a reply with an empty thought that it leaves out of past turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<t>\n\n</t>\n\n{% endif %}"
)
GREEDY = {"shaping": Shaping(temperature=0), "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tokenizer = functools.partial(write_byte_level_tokenizer, chat_template=TEMPLATE)
    folder = tmp_path_factory.mktemp("hybrid")
    return CASES["qwen3.5"].write(folder, max_position_embeddings=2048, write_tokenizer=tokenizer)


def computed(engine):
    return engine.stats()["tokens_computed"]


def load(model, states, **options):
    memory = 2 * states * cpu_backend(model).state_bytes
    return logitd.load(model, backend="cpu", threads=1, cache_memory=memory, **options)


@pytest.mark.parametrize(("states", "batch_tokens"), [(8, 96), (25, 96), (25, 1000)])
@pytest.mark.parametrize("echo", [False, True])
def test_choices_after_a_shared_prefix_are_computed_about_once(hybrid, states, batch_tokens, echo):
    shots = random_ids(333).tolist()
    paths = [
        [
            *shots,
            5 + question % 3,
            *random_ids(40, question + 1),
            7,
            7,
            9 + option % 2,
            option,
            8,
            8,
        ]
        for question in range(16)
        for option in range(6)
    ]
    paths.sort()
    distinct = len({tuple(path[:n]) for path in paths for n in range(1, len(path))})
    with running_engine(hybrid, states=states, batch_tokens=batch_tokens) as engine:
        score(engine, paths, start=1 if echo else len(paths[0]) - 6)
        assert distinct <= computed(engine) <= 1.25 * distinct


def test_scoring_again_runs_no_layer_even_without_a_state(hybrid):
    paths = [random_ids(100, seed) for seed in range(3)]
    with running_engine(hybrid, states=1) as engine:
        first = [bits(scores) for scores in score(engine, paths)]
        assert [bits(scores) for scores in score(engine, paths)] == first
        assert computed(engine) == 3 * 99


def test_a_chats_second_turn_repeats_few_tokens(hybrid):
    messages = [{"role": "user", "content": CORPUS}]
    body = {"temperature": 0, "return_token_ids": True, "ignore_eos": True}
    with load(hybrid, states=24) as lm:
        first = lm.chat(messages=messages, max_tokens=200, **body).choices[0].prompt_token_ids
        messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
        reply = lm.chat(messages=messages, max_tokens=1, **body)
    second = reply.choices[0].prompt_token_ids
    shared = int(np.argmin(np.equal(first, second[: len(first)])))
    assert 250 < shared < len(first) - 5
    assert shared - 16 <= reply.usage.prompt_tokens_details.cached_tokens <= shared


@pytest.mark.parametrize("states", [8, 64])
def test_many_choices_take_turns_with_the_states_and_repeat_no_prompt(hybrid, states):
    with running_engine(hybrid, states=states) as engine:
        drawn = {"n": 30, "seed": 1, "max_tokens": 20, "ignore_eos": True}
        choices = sample(engine, hybrid, random_ids(200), **drawn)
        distinct = 200 + len({tokens[:n] for tokens, _ in choices for n in range(1, 20)})
        assert distinct <= computed(engine) <= 1.25 * distinct


def test_a_draft_that_fails_goes_back_only_to_its_beginning(hybrid):
    # Among three tokens, the path's ending has nearly always occurred before.
    drawn = GREEDY | {"max_tokens": 150, "adjustments": Adjustments({5: 50, 6: 50, 7: 50})}
    drawn |= {"shaping": Shaping(temperature=2), "seed": 1}
    with running_engine(hybrid, draft=False) as engine:
        plain = sample(engine, hybrid, random_ids(100), **drawn)
    with running_engine(hybrid, states=3) as engine:
        assert sample(engine, hybrid, random_ids(100), **drawn) == plain
        stats = engine.stats()
    assert 0 < stats["drafts_accepted"] < stats["tokens_drafted"]
    assert stats["tokens_computed"] <= 250 + stats["tokens_drafted"]


class Ask(Job):
    """One step of decoding."""

    def __init__(self, path):
        self.found = None
        answer = functools.partial(setattr, self, "found")
        self._query = NextQuery(tokens=ids(path), k=3, seen=len(path), answer=answer)

    done = property(lambda self: self.found is not None)

    def queries(self, spare_tokens):
        return [self._query]


def ask(engine, path):
    engine.submit(job := Ask(path)).result()
    return bits(job.found[:3])


@pytest.mark.parametrize("back", [1, 3, 10, 40, 150])
def test_going_back_costs_in_proportion_to_the_distance(hybrid, back):
    path = random_ids(500).tolist()
    with running_engine(hybrid, states=48) as engine:
        for length in range(300, 501):
            ask(engine, path[:length])
        before = computed(engine)
        ask(engine, [*path[:-back], 1])
        assert computed(engine) - before <= 4 + back


@settings(max_examples=25)
@given(
    moves=st.lists(st.tuples(st.integers(0, 40), st.lists(st.integers(3, 4), max_size=40))),
    states=st.integers(1, 9),
    batch_tokens=st.sampled_from([3, 96]),
)
def test_any_walk_gives_the_bits_of_a_fresh_start(hybrid, moves, states, batch_tokens):
    path, found = [9], {}
    with running_engine(hybrid, slots=70, states=states, batch_tokens=batch_tokens) as engine:
        for back, added in moves:
            path = (path[: max(1, len(path) - back)] + added)[:70]
            found[len(found), *path] = ask(engine, path)
    with running_engine(hybrid, states=1) as engine:
        for (number, *path), answer in found.items():
            engine._cache.clear()
            assert ask(engine, path) == answer, number


BANNING = {"logit_bias": {"67": 30, "68": 30, "69": 30}, "sampler_args": "ab", "seed": 1, "n": 3}


@pytest.mark.parametrize("search", ["beam", "backtracking"])
def test_a_search_has_the_logprobs_of_plain_scoring(hybrid, search):
    body = {"beam_width": 7, "use_beam_search": True, "n": 3}
    if search == "backtracking":
        body = BANNING | {"sampler_wasm": example("ban_phrase")}
    prompt = random_ids(30).tolist()
    body |= {"prompt": prompt, "max_tokens": 25, "logprobs": 0, "return_token_ids": True}
    found = []
    for states in 3, 100:
        with load(hybrid, states) as lm:
            choices = lm.complete(**body).choices
        found.append([(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices])
    assert found[0] == found[1]
    for tokens, logprobs in found[0]:
        with running_engine(hybrid) as engine:
            assert score(engine, [prompt + tokens], start=30)[0].logprobs.tolist() == logprobs


@pytest.mark.parametrize("memory", [10**5, 10**6, 10**8])
def test_states_count_against_the_caches_memory(hybrid, memory):
    backend = cpu_backend(hybrid)
    plan = plan_cache(backend, memory, None)
    # Two layers, each with 4 matrices of 13 x 53 and a convolution's last 3 inputs.
    assert backend.state_bytes >= 2 * 4 * (4 * 13 * 53 + 3 * (4 * 13 + 4 * 53))
    used = plan.states * backend.state_bytes + plan.tokens * token_bytes(backend)
    assert plan.states > 0
    assert 0.95 * memory < used <= memory


def test_a_cache_too_small_for_a_state_still_works_and_says_so(hybrid, caplog):
    with logitd.load(hybrid, backend="cpu", cache_memory="30KB") as lm:
        assert lm.complete(prompt=[5, 6], max_tokens=3, ignore_eos=True).usage.total_tokens == 5
    assert "recurrent state" in caplog.text
