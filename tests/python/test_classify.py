import pandas as pd
import pytest

from logitd._entrypoints.python import classify
from tests.serving.helpers import refusal

LABELS = ["sea", "light"]


def test_a_question_gives_the_odds_of_a_decision(lm):
    (item,) = lm.classify("The keeper", LABELS, question="Which?")
    choices = [{"value": label} for label in LABELS]
    question = {"type": "choice", "instructions": "Which?", "choices": choices}
    (answer,) = lm.decide("The keeper", [question]).answers
    assert item.probabilities == {each.value: each.probability for each in answer.probabilities}
    assert (item.label, item.coverage) == (answer.choice, answer.coverage)


def test_a_frame_lines_up_with_the_series(lm, monkeypatch):
    monkeypatch.setattr(classify, "_AT_ONCE", 2)
    texts = pd.Series(["a", "the night", "ships"], index=[9, 8, 7])
    labelled = lm.classify(texts, pd.Series(LABELS), prompt="{text} is the")
    frame = labelled[1:].to_pandas()
    assert list(frame) == ["document", "text", "label", "p_sea", "p_light", "coverage"]
    assert frame["text"].to_dict() == {8: "the night", 7: "ships"}
    reply = lm.loglikelihood("ships is the", [" sea", " light"])
    assert frame.loc[7, "p_sea"] == pytest.approx(reply.choices[0].probability)
    assert "3 texts" in repr(labelled)
    assert list(lm.classify([], LABELS, prompt="{text}").to_pandas()) == list(frame)

    too_long = refusal(lm.classify, ["a", "b", "c", "x " * 900], LABELS, prompt="{text}")
    assert too_long.message.startswith("texts[3]: The prompt is too long")
    assert (
        "texts[1] should be" in refusal(lm.classify, ["a", None], LABELS, prompt="{text}").message
    )
    for labels in None, "sea,light", [1, 2]:
        assert refusal(lm.classify, "a", labels, prompt="{text}").param == "labels"
