import math

import numpy as np
import pytest

from logitd._interface.service import Route
from logitd._interface.steps import finish
from logitd._protocol.errors import RequestError
from logitd._scoring.classifier import Classifier
from logitd._scoring.grading import Grades
from tests.decisions.helpers import answer, choice, odds
from tests.serving.helpers import ask, refusal, serve

TEXTS = [f"The keeper counted {number} ships." for number in range(40)]


def classify(service, texts, labels, **how):
    return finish(Classifier.of(labels, **how).run(service, texts))


def masses(service, prompt, continuations):
    reply = ask(service, Route.LOGLIKELIHOOD, prompt=prompt, continuations=continuations)
    return np.array([math.exp(each["logprob"]) for each in reply["choices"]])


@pytest.mark.parametrize("orderings", [None, 1])
def test_a_question_gives_each_text_its_decision(service, orderings):
    how = {"question": "Which?", "orderings": orderings}
    columns = classify(service, TEXTS, ["sea ", " fox"], **how).columns()
    assert list(columns) == ["label", "p_sea", "p_fox", "coverage", "spread"]
    for text, row in zip(TEXTS, zip(*columns.values(), strict=True), strict=True):
        alone = answer(service, choice("sea", "fox"), input=text, orderings=orderings)
        assert row == (alone["choice"], *odds(alone), alone["coverage"], alone["spread"])


@pytest.mark.parametrize(
    ("prompt", "context", "space"),
    [
        ("{text}\nMood:", "{text} {0}\nMood:", " "),
        ("{text}\nMood: ", "{text} {0}\nMood:", " "),
        ("{text}\n", "{text} {0}\n", ""),
        ('{"a": "{text}", "b": "', '{"a": "{text} {0}", "b": "', ""),
        ('"{text}"', '"{text} {0}"', " "),
        ("{text}\n答：", "{text} {0}\n答：", ""),
        ("{text}\nคือ", "{text} {0}\nคือ", ""),
        ("{text}\n답:", "{text} {0}\n답:", " "),
    ],
)
def test_a_prompt_keeps_its_braces_and_gets_one_space(service, prompt, context, space):
    done = classify(service, ["{text} {0}"], ["sea", "fox"], prompt=prompt)
    raw = masses(service, context, [f"{space}sea", f"{space}fox"])
    assert done.probabilities[0] == pytest.approx(raw / raw.sum())
    assert done.checks["coverage"][0] == pytest.approx(raw.sum(), rel=1e-9, abs=0)


def test_a_label_gives_up_the_mass_of_those_that_it_begins(service):
    labels = ["the sea is", "the", "the sea", "the keeper", "fox"]
    calm, the, sea, keeper, fox = masses(service, "a", [f" {label}" for label in labels])
    own = np.array([calm, the - sea - keeper, sea - calm, keeper, fox])
    done = classify(service, ["a"], labels, prompt="{text}")
    assert done.probabilities[0] == pytest.approx(own / own.sum(), rel=1e-9)
    assert done.checks["coverage"][0] == pytest.approx(the + fox, rel=1e-9)


def test_a_bad_text_keeps_its_place_even_in_a_short_queue(roomy_model):
    texts = ["sea " * 5000, *TEXTS, RequestError("Unreadable."), "\ud800"]
    with serve(roomy_model, max_queue_depth=1) as service:
        done = classify(service, texts, ["sea", "fox"], question="Which?")
    assert sorted(done.errors) == [0, 41, 42]
    failed = [number in done.errors for number in range(len(texts))]
    assert [label is None for label in done.columns()["label"]] == failed
    assert np.isnan(done.checks["coverage"]).tolist() == failed


def test_closing_cancels_every_call(service, monkeypatch):
    calls = []

    class Unfinished:
        finished = cancelled = False

        def __init__(self, *_):
            calls.append(self)

        def cancel(self):
            self.cancelled = True

    monkeypatch.setattr(service, "submit", Unfinished)
    steps = Classifier.of(["sea", "fox"], question="Which?").run(service, TEXTS)
    next(steps)
    steps.close()
    assert 1 < len(calls) < len(TEXTS)
    assert all(call.cancelled for call in calls)


@pytest.mark.parametrize(
    ("labels", "how", "param"),
    [
        ("ab", {"question": "a"}, "labels"),
        ([0, 1], {"question": "a"}, "labels"),
        (["a"], {"question": "a"}, "labels"),
        (["a", " "], {"question": "a"}, "labels"),
        (["a", "b", "a "], {"question": "a"}, "labels"),
        (["a", "b"], {}, "question"),
        (["a", "b"], {"question": " "}, "question"),
        (["a", "b"], {"question": "a", "prompt": "{text}"}, "question"),
        (["a", "b"], {"question": "Is {text} kind?"}, "question"),
        (["a", "b"], {"question": "a", "join": ""}, "join"),
        (["a", "b"], {"prompt": "{review}"}, "prompt"),
        (["a", "b"], {"prompt": "{text}", "orderings": 2}, "orderings"),
    ],
)
def test_bad_settings_are_named(labels, how, param):
    assert refusal(Classifier.of, labels, **how).param == param


def test_grades_match_a_calculation_by_hand():
    grades = Grades(["yes", "no"])
    assert grades.figures()["accuracy"] is None
    for gold, yes in [("yes", 0.92), (" No ", 0.98), ("no", 0.35), ("no", 0), ("", 1), ("n/a", 1)]:
        grades.add(gold, "yes" if yes > 0.5 else "no", [yes, 1 - yes])
    assert grades.figures() == {
        "graded": 4,
        "accuracy": 0.75,
        "log_loss": pytest.approx(-math.log(0.92 * 0.02 * 0.65 * 1) / 4),
        "calibration_error": pytest.approx((abs(0.92 + 0.98 + 1 - 2) + abs(0.65 - 1)) / 4),
        "confusion": {"yes": {"yes": 1, "no": 0}, "no": {"yes": 1, "no": 2}},
        "left_out": {"failed": 0, "blank": 1, "unknown": 1},
        "unknown_labels": ["n/a"],
    }


def test_gold_labels_are_known_as_tools_respell_them():
    grades = Grades(["1", "é", "True", "2.5"])
    for gold, label in [
        ("1.0", "1"),
        ("E\u0301", "é"),
        ("true", "True"),
        ("2.5", "2.5"),
        ("10", "1"),
    ]:
        grades.add(gold, label, [0.25] * 4)
    assert (grades.figures()["accuracy"], grades.figures()["unknown_labels"]) == (1, ["10"])


def test_an_empty_text_is_labelled_with_a_warning(service):
    done = classify(service, ["a", " "], ["sea", "fox"], prompt="{text}")
    codes = [[warning["code"] for warning in done.warnings[number]] for number in (0, 1)]
    assert (done.errors, codes) == ({}, [["uninformative"], ["empty_text", "uninformative"]])
