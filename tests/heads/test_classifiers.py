"""Classification, reward and guard models, against transformers."""

import csv
import functools
import json

import numpy as np
import pytest
from scipy.special import expit, softmax

import logitd
from logitd._interface.service import Route
from tests.backends.test_family_options import edit_weights
from tests.heads.models import DTYPES, EAGER, TEXTS, assert_near, load, refusal, write_with
from tests.support.sentencepiece import write_sentencepiece_tokenizer

CHAT = [{"role": "user", "content": "Is the sea calm?"}, {"role": "assistant", "content": "Yes."}]
LABELS = {"id2label": {0: "safe", 1: "unsafe", 2: "unsure"}}
MODELS = {
    "guard": ("qwen3", LABELS),
    "reward": ("llama", {"num_labels": 1, "pad_token_id": 2}),
    "bos": ("mistral", LABELS | {"tokenizer": write_sentencepiece_tokenizer}),
    "several": ("gemma2", LABELS | {"problem_type": "multi_label_classification"}),
    "regression": ("gpt2", {"num_labels": 2, "problem_type": "regression"}),
    "hybrid": ("qwen3-next", LABELS),
    "neox": ("neox", LABELS),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        auto, (case, settings) = "AutoModelForSequenceClassification", MODELS[name]
        return write_with(auto, tmp_path_factory.mktemp(name), case, **settings)

    return write


def expected_logits(folder, inputs):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(folder, **EAGER)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = (
        tokenizer(x) if isinstance(x, str) else tokenizer.apply_chat_template(x) for x in inputs
    )
    with torch.no_grad():
        return np.array([model(torch.tensor([x["input_ids"]])).logits[0].numpy() for x in encoded])


@pytest.mark.parametrize("name", MODELS)
def test_texts_and_chats_get_the_logits_of_transformers(name, folder_of):
    expected = expected_logits(folder_of(name), inputs := [*TEXTS, CHAT, CHAT[:1]])
    with load(folder_of(name)) as lm:
        found = lm.classify(inputs)
        assert lm.classify(CHAT)[0].logits == found[4].logits
    assert_near([each.logits for each in found], expected)
    assert [each.label_index for each in found] == expected.argmax(1).tolist()
    odds = {"reward": expit(expected), "several": expit(expected), "regression": expected[:, :0]}
    found_odds = [list(each.probabilities.values()) for each in found]
    assert_near(found_odds, odds.get(name, softmax(expected, axis=1)))
    assert "logit=" in repr(found[0])
    assert_near(list(found.to_pandas()["logits"]), expected)


def test_the_head_reads_the_last_token_that_is_not_padding(folder_of):
    with load(folder_of("reward")) as lm:
        first, padded = lm.classify([[5, 6, 7], [5, 6, 7, 2, 2]])
        as_text = lm.classify("a<|im_end|>")[0].logits
        as_token = lm.classify("a<|im_end|>", parse_special=True)[0].logits
        assert as_token == lm.classify("a")[0].logits != as_text
    assert first.logits == padded.logits


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_alone_and_among_others(dtype, folder_of):
    with load(folder_of("hybrid"), dtype=dtype) as lm:
        together = [each.logits for each in lm.classify(TEXTS)]
    with load(folder_of("hybrid"), dtype=dtype, threads=3) as lm:
        assert [lm.classify(text)[0].logits for text in TEXTS[::-1]] == together[::-1]
    expected = expected_logits(folder_of("hybrid"), TEXTS)
    assert_near(together, expected, 0.2 * np.abs(expected).max())


def test_torch_gives_the_same(folder_of):
    with load(folder_of("guard"), backend="torch", device="cpu") as lm:
        found = [each.logits for each in lm.classify(TEXTS)]
    assert_near(found, expected_logits(folder_of("guard"), TEXTS))


def test_a_table_needs_no_labels_and_is_graded(cli, folder_of, tmp_path):
    expected = expected_logits(folder_of("guard"), [*TEXTS, CHAT])
    golds = [LABELS["id2label"][number] for number in expected.argmax(1)]
    with (tmp_path / "in.csv").open("w") as file:
        rows = zip([*TEXTS, json.dumps(CHAT), ""], [*golds, "safe"], strict=True)
        csv.writer(file).writerows([("text", "gold"), *rows])
    command = "classify", "in.csv", "--model", folder_of("guard"), "--gold", "gold", "--json"
    assert json.loads(cli(*command, "-o", "out.jsonl").out)["accuracy"] == 1
    *rows, empty = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert_near([row["logits"] for row in rows], expected)
    assert_near([row["p_unsafe"] for row in rows], softmax(expected, axis=1)[:, 1])
    assert "The text should not be empty" in empty["error"]
    cli(*command, "-o", "int8.jsonl", "--dtype", "int8")
    assert [cli("diff", "out.jsonl", other).status for other in ("out.jsonl", "int8.jsonl")] == [
        0,
        1,
    ]


def test_calibration_needs_one_right_label(folder_of):
    pairs = [(f"{text} {n}", ["safe", "unsafe"][n % 2]) for n, text in enumerate(TEXTS * 10)]
    with load(folder_of("guard")) as lm:
        assert lm.classify(TEXTS, calibrate=pairs)[0].probabilities["unsure"] < 0.1
    with load(folder_of("several")) as lm:
        assert refusal(lm.classify, TEXTS, calibrate=pairs).param == "calibrate"


def test_it_is_never_run_as_a_language_model(cli, folder_of, tiny_model, tmp_path):
    with load(folder_of("guard")) as lm:
        for call in lm.complete, lm.score, lm.logprobs, lm.perplexity:
            assert "/v1/classify" in refusal(call, "the sea").message
        assert refusal(lm.classify, "a", ["yes", "no"]).param == "labels"
        assert refusal(lm.classify, "a", question="Which?").param == "question"
        assert refusal(lm.rerank, "a", ["b"]).param == "model"
    with load(tiny_model) as lm:
        assert refusal(lm._calls.service.submit, Route.CLASSIFY, {"input": "a"}).param == "model"
    (tmp_path / "in.txt").write_text("the sea")
    failed = cli("score", "in.txt", "--model", folder_of("guard"))
    assert failed.status == 2
    assert "no head that predicts tokens" in failed.err


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop("score.weight"), "lacks the tensor score.weight"),
        (lambda t: t.update({"score.weight": t["score.weight"][:2].copy()}), r"shape \(2, 48\)"),
        (lambda t: t.update({"score.dense.weight": t["score.weight"]}), "score.dense.weight"),
    ],
)
def test_another_head_is_refused(edit, cause, tmp_path):
    edit_weights(write_with("AutoModelForSequenceClassification", tmp_path, **LABELS), edit)
    with pytest.raises(logitd.LoadError, match=cause):
        load(tmp_path)
