import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import logitd
from tests.service.helpers import SCORE
from tests.support.reference import GPT2, PYTHIA, SMOLLM2, reference_logprobs
from tests.support.tiny import CORPUS

TOLERANCES = {GPT2: 1e-3, PYTHIA: 2e-2, SMOLLM2: 1e-3}
LICENCE = Path(__file__).parents[2] / "LICENSE"


@pytest.fixture(scope="module")
def smol():
    with logitd.load(SMOLLM2, backend="cpu", cache_memory="128MB") as lm:
        yield lm


@pytest.mark.parametrize(
    ("model", "length"),
    [
        (SMOLLM2, 96),
        (PYTHIA, 96),
        *(pytest.param(model, 1024, marks=pytest.mark.slow) for model in TOLERANCES),
    ],
)
def test_logprobs_and_greedy_output_are_those_of_transformers(model, length):
    from transformers import AutoTokenizer

    text = CORPUS + " ".join(LICENCE.read_text().split())
    ids = AutoTokenizer.from_pretrained(model)(text)["input_ids"][:length]
    assert len(ids) == length
    with logitd.load(model, backend="cpu", cache_memory="128MB") as lm:
        ours = lm.complete(prompt=ids, **SCORE).choices[0].logprobs.token_logprobs[1:]
        body = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        greedy = lm.complete(prompt="The lighthouse keeper counted the", **body).choices[0]

    theirs = reference_logprobs(model, ids)[np.arange(length - 1), ids[1:]]
    assert np.abs(ours - theirs).max() < TOLERANCES[model]
    # Each token being transformers' best after the ones before it makes this its greedy output.
    rows = reference_logprobs(model, greedy.prompt_token_ids + greedy.token_ids)[-25:-1]
    assert greedy.token_ids == rows.argmax(axis=1).tolist()


def test_text_has_the_tokens_of_the_checkpoints_own_file(smol):
    text = "Here are the steps:\n\n1. Boil water.\n\n2. Add pasta."
    logprobs = smol.complete(prompt=text, **SCORE).choices[0].logprobs.token_logprobs
    assert (len(logprobs), sum(logprobs[1:])) == (18, pytest.approx(-45.06, abs=0.01))


def test_the_default_model_warns_of_its_bos_and_of_the_bytes_that_it_lacks(smol):
    result = smol.perplexity(" yes\x04")
    assert {warning.code for warning in result.warnings} == {"bos_opens_turn", "dropped_characters"}
    assert (result.prefix_token, result.bytes) == ("<|im_start|>", 4)


def test_with_add_eos_the_longer_label_can_win(smol):
    messages = [{"role": "user", "content": "Repeat exactly these two words: billing dispute"}]
    body = {"messages": messages, "continuations": ["billing", "billing dispute"]}
    short, long = smol.loglikelihood(**body).choices
    assert short.probability > long.probability
    short, long = smol.loglikelihood(**body, add_eos=True).choices
    assert short.probability < long.probability


def test_a_million_answers_to_a_0_or_1_question_follow_the_logprobs(capsys):
    example = runpy.run_path(str(LICENCE.parent / "examples" / "zero_or_one.py"))
    choices, total = example["sampled"].choices, example["SAMPLES"]
    assert sum(choice.count for choice in choices) == total == 1_000_000
    assert {choice.message.content for choice in choices[:2]} == {"0", "1"}
    for choice in choices[:2]:
        expected = total * math.exp(choice.logprobs.content[0].logprob)
        assert abs(choice.count - expected) < 4 * math.sqrt(expected)
    assert len(example["tops"]) == 1
    assert "1,000,000 times" in capsys.readouterr().out
