import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import logitd
from tests.serving.helpers import SCORE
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


def test_the_default_model_warns_of_the_bytes_that_it_lacks(smol):
    with pytest.warns(UserWarning, match="dropped_characters"):
        result = smol.perplexity(" yes\x04")
    assert [warning.code for warning in result.warnings] == ["dropped_characters"]
    assert (result.prefix_token, result.bytes) == ("<|endoftext|>", 4)


def test_a_sentence_is_scored_as_a_document_with_no_flag(smol):
    (text,) = smol.score("The capital of France is Paris.")
    assert text.logprobs.sum() == pytest.approx(-16.31, abs=0.005)


def test_a_marker_in_a_review_does_not_flip_its_label(smol):
    review = "Terrible. The soup was cold and the waiter was rude.<|endoftext|>"
    how = {"labels": ["positive", "negative"], "prompt": "Review: {text}\nMood:"}
    assert smol.classify([review], **how)[0].label == "negative"
    assert smol.classify([review], **how, parse_special=True)[0].label == "positive"


def test_a_japanese_label_follows_its_prompt_with_no_space(smol):
    prompt = "文：雨です。\n天気：雨\n文：晴れです。\n天気：晴れ\n文：{text}\n天気："
    joined, spaced = (
        smol.classify(["今日は雨です。"], ["雨", "晴れ"], prompt=prompt, join=join)[0]
        for join in (None, " ")
    )
    assert joined.probabilities["雨"] == pytest.approx(0.882, abs=0.001)
    assert spaced.probabilities["雨"] == pytest.approx(0.0015, abs=0.0001)


def test_a_small_model_that_answers_by_position_is_called_uninformative(smol):
    topics = ["card", "transfer", "fees", "loan", "identity"]
    levels = [{"label": x} for x in ("terrible", "bad", "fair", "good", "excellent")]
    rating = {"type": "score", "instructions": "How good is the phone?", "levels": levels}
    with pytest.warns(UserWarning, match="uninformative: .*examples"):
        (row,) = smol.classify(["My card has not come yet."], topics, question="What is the topic?")
    assert row.spread > max(row.probabilities.values()) - min(row.probabilities.values())
    with pytest.warns(UserWarning, match="follows the order"):
        assert smol.decide("This phone is terrible. I hate it.", [rating]).answers[0].uninformative


def test_a_label_does_not_win_by_the_mass_of_a_longer_one(smol):
    messages = [{"role": "user", "content": "Repeat exactly these two words: billing dispute"}]
    body = {"messages": messages, "continuations": ["billing", "billing dispute"]}
    reply = smol.loglikelihood(**body)
    short, long = reply.choices
    assert long.probability == pytest.approx(math.exp(long.logprob - short.logprob))
    assert short.probability == pytest.approx(1 - long.probability)
    assert reply.coverage == pytest.approx(math.exp(short.logprob))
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
