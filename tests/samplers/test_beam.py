import itertools
import math

import pytest

import logitd
from tests.samplers.support import PROMPT, complete, ids, load, unscored
from tests.support.reference import reference_logprobs, reference_model
from tests.support.samplers import example
from tests.support.tiny import EOS


def transformers_beams(model, prompt, width, max_tokens, eos_bias, length_penalty=1.0, **settings):
    import torch

    def favour_eos(_, scores):
        scores[:, EOS] += eos_bias
        return scores

    output = reference_model(model).generate(
        torch.tensor([prompt.tolist()]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        length_penalty=length_penalty,
        logits_processor=[favour_eos],
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    rows = output.sequences[:, len(prompt) :].tolist()
    sequences = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return sequences, output.sequences_scores.tolist()


def scores(reply):
    return [choice.score for choice in reply.choices]


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -0.5])
@pytest.mark.parametrize(("width", "eos_bias"), [(2, 0), (3, 4), (5, 3), (8, 5)])
def test_beam_search_equals_transformers(
    lm, tiny_model, tokenizer, width, eos_bias, length_penalty
):
    for prompt in (PROMPT, "Is the sea calm?"):
        sequences, expected = transformers_beams(
            tiny_model, tokenizer.encode(prompt), width, 14, eos_bias, length_penalty
        )
        body = {"prompt": prompt, "n": width, "max_tokens": 14, "logit_bias": {EOS: eos_bias}}
        reply = complete(lm, **body, use_beam_search=True, length_penalty=length_penalty)
        assert ids(reply) == sequences
        assert scores(reply) == pytest.approx(expected, rel=1e-4, abs=1e-4)
        if length_penalty == 1:
            in_c = complete(
                lm, **body, sampler_wasm=example("beam_search"), sampler_args=f"{width}"
            )
            assert (ids(in_c), scores(in_c)) == (sequences, scores(reply))


def test_a_stop_string_ends_a_beam_as_in_transformers(lm, tiny_model, tokenizer):
    import torch

    prompt = tokenizer.encode(PROMPT)

    def has_stop(sequences, *_, **__):
        texts = (tokenizer.decode(row[len(prompt) :]) for row in sequences.tolist())
        return torch.tensor(["a" in text for text in texts])

    sequences, expected = transformers_beams(
        tiny_model, prompt, 6, 10, 0, stopping_criteria=[has_stop]
    )
    reply = complete(lm, use_beam_search=True, n=6, max_tokens=10, stop="a")
    assert "stop" in [choice.finish_reason for choice in reply.choices]
    assert scores(reply) == pytest.approx(expected, abs=1e-4)
    for ours, theirs in zip(ids(reply), sequences, strict=True):
        assert ours == theirs[: len(ours)]


def test_a_wide_beam_finds_the_best_path_of_a_crf(lm, tiny_model, tokenizer):
    state_of = {40: "A", 300: "A", 77: "B", 350: "C"}
    weights = {
        "start": {"A": 6.0, "other": None},
        "A": {"A": -9.0, "B": -8.0, "C": None, "other": None},
        "B": {"B": None, "C": 3.5, "other": None},
        "C": {"A": 1.0, "B": 2.0, "other": None},
    }
    prompt = tokenizer.encode(PROMPT).tolist()

    def score(path):
        states = itertools.pairwise(["start", *map(state_of.get, path)])
        steps = [weights[before].get(after, 0) for before, after in states]
        if None in steps:
            return -math.inf
        rows = reference_logprobs(tiny_model, prompt + list(path))[len(prompt) - 1 :]
        return (sum(steps) + sum(rows[i, token] for i, token in enumerate(path))) / len(path)

    ranked = sorted((score(path), list(path)) for path in itertools.product(state_of, repeat=4))
    best_scores, best_paths = zip(*ranked[:-4:-1], strict=True)
    states = {name: [t for t in state_of if state_of[t] == name] for name in "ABC"}
    body = {"transitions": {"states": states, "weights": weights}, "max_tokens": 4}
    reply = complete(lm, **body, use_beam_search=True, beam_width=64, n=3)
    assert ids(reply) == list(best_paths)
    assert scores(reply) == pytest.approx(best_scores, abs=1e-4)
    assert ids(complete(lm, **body, temperature=0)) != [best_paths[0]]


def test_a_beam_under_a_grammar_may_have_fewer_choices(lm):
    reply = complete(lm, use_beam_search=True, n=5, regex="[xqz]")
    assert sorted(choice.text for choice in reply.choices) == ["q", "x", "z"]
    assert scores(reply) == sorted(scores(reply), reverse=True)


def test_a_beam_leaves_dead_ends_and_says_when_all_are(lm):
    states = {"dead": [40], "alive": [41]}
    weights = {
        "start": {"dead": 50, "other": None},
        "dead": {"dead": None, "alive": None, "other": None},
    }
    body = {"transitions": {"states": states, "weights": weights}, "use_beam_search": True}
    assert ids(complete(lm, **body, beam_width=2))[0][0] == 41
    with pytest.raises(logitd.RequestError, match="Nothing is left to draw"):
        complete(lm, **body, beam_width=1)


def test_a_beam_is_the_same_streamed_and_in_a_cache_that_evicts(lm, tiny_model):
    body = {"use_beam_search": True, "beam_width": 12, "n": 3, "max_tokens": 40, "logprobs": 2}
    expected = complete(lm, **body)
    streamed = complete(lm, **body, stream=True)
    assert (unscored(streamed), scores(streamed)) == (unscored(expected), scores(expected))
    with load(tiny_model, cache_memory="70KB") as cramped:
        assert cramped.max_context < 120
        assert complete(cramped, **body).choices == expected.choices
