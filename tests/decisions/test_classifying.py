import math

import numpy as np
import pytest
from scipy import stats

from logitd._interface.service import Route
from logitd._interface.steps import finish
from logitd._scoring.labels.asking import Asking
from logitd._scoring.labels.classifier import Classifier, Labelled
from logitd._scoring.labels.gold import GoldReader, Options
from logitd._scoring.labels.grading import Grades
from logitd._scoring.labels.items import Item
from tests.decisions.helpers import answer, choice, odds
from tests.serving.helpers import ask, refusal, serve

TEXTS = [f"The keeper counted {number} ships." for number in range(40)]

pytestmark = pytest.mark.filterwarnings("ignore:(uninformative|braces_kept|empty_text)")


def asked(service, texts):
    items = [Item(text, ("Which?",), ("sea", "fox")) for text in texts]
    return Classifier.of(Asking(labels=("sea", "fox"), question="Which?")).run(service, items)


def masses(service, prompt, continuations):
    reply = ask(service, Route.LOGLIKELIHOOD, prompt=prompt, continuations=continuations)
    return np.array([math.exp(each["logprob"]) for each in reply["choices"]])


@pytest.mark.parametrize("orderings", [None, 1])
def test_a_question_gives_each_text_its_decision(lm, service, orderings):
    how = {"question": "Which?", "orderings": orderings}
    columns = dict(lm.classify(TEXTS, ["sea ", " fox"], **how).to_pandas().iloc[:, 2:].items())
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
def test_a_prompt_keeps_its_braces_and_gets_one_space(lm, service, prompt, context, space):
    (done,) = lm.classify(["{text} {0}"], ["sea", "fox"], prompt=prompt)
    raw = masses(service, context, [f"{space}sea", f"{space}fox"])
    assert list(done.probabilities.values()) == pytest.approx(raw / raw.sum())
    assert done.coverage == pytest.approx(raw.sum(), rel=1e-9, abs=0)


def test_a_label_gives_up_the_mass_of_those_that_it_begins(lm, service):
    labels = ["the sea is", "the", "the sea", "the keeper", "fox"]
    calm, the, sea, keeper, fox = masses(service, "a", [f" {label}" for label in labels])
    own = np.array([calm, the - sea - keeper, sea - calm, keeper, fox])
    (done,) = lm.classify(["a"], labels, prompt="{text}")
    assert list(done.probabilities.values()) == pytest.approx(own / own.sum(), rel=1e-9)
    assert done.coverage == pytest.approx(the + fox, rel=1e-9)


def test_a_bad_text_keeps_its_place_even_in_a_short_queue(roomy_model):
    with serve(roomy_model, max_queue_depth=1) as service:
        done = finish(asked(service, ["sea " * 5000, *TEXTS, "\ud800"]))
    assert (sorted(done.errors), list(done.answers)) == ([0, 41], list(range(1, 41)))


def test_closing_cancels_every_call(service, monkeypatch):
    calls = []

    class Unfinished:
        finished = cancelled = False

        def __init__(self, *_):
            calls.append(self)

        def cancel(self):
            self.cancelled = True

    monkeypatch.setattr(service, "submit", Unfinished)
    steps = asked(service, TEXTS)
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
        (["a", "b"], {"question": "a", "choices": [["a", "b"]]}, "choices"),
        (["a", "b"], {"question": "a", "gold": ["a"], "gold_values": [0, 1, 2]}, "gold_values"),
        (["a", "b"], {"question": "a", "gold_values": [0, 1]}, "gold_values"),
        (["a", "b"], {"question": "a", "gold": ["a", "b"]}, "gold"),
        (["a", "b"], {"question": "a", "max_error": 0.1}, "max_error"),
        (["a", "b"], {"question": "a", "max_error": 5, "calibrate": []}, "max_error"),
        (["a", "b"], {"question": "a", "confidence": 0.5}, "confidence"),
        (["a", "b"], {"question": "a", "against": "other"}, "against"),
        (["a", "b"], {"question": "a", "join": ""}, "join"),
        (["a", "b"], {"prompt": "{review}"}, "prompt"),
        (["a", "b"], {"prompt": "{text}", "orderings": 2}, "orderings"),
    ],
)
def test_bad_settings_are_named(lm, labels, how, param):
    assert refusal(lm.classify, "a", labels, **how).param == param


def graded(grades, labels, gold, best, probabilities):
    gold = GoldReader(labels, ()).read(gold, Options(labels, ()))
    grades.add(Item("", (), labels, gold), Labelled(best, probabilities, ()))


def test_grades_match_a_calculation_by_hand():
    grades = Grades(["yes", "no"])
    assert grades.figures()["accuracy"] is None
    for gold, yes in [("yes", 0.92), (" No ", 0.98), ("no", 0.35), ("no", 0), ("", 1), ("n/a", 1)]:
        graded(grades, ("yes", "no"), gold, int(yes < 0.5), [yes, 1 - yes])
    assert grades.figures() == {
        "graded": 4,
        "accuracy": 0.75,
        "accuracy_interval": pytest.approx(list(stats.binomtest(3, 4).proportion_ci())),
        "majority_accuracy": 0.75,
        "log_loss": pytest.approx(-math.log(0.92 * 0.02 * 0.65 * 1) / 4),
        "calibration_error": pytest.approx((abs(0.92 + 0.98 + 1 - 2) + abs(0.65 - 1)) / 4),
        "confusion": {"yes": {"yes": 1, "no": 0}, "no": {"yes": 1, "no": 2}},
        "left_out": {"failed": 0, "blank": 1, "unknown": 1},
        "unknown_labels": ["n/a"],
    }


def test_gold_labels_are_known_as_tools_respell_them():
    grades = Grades(labels := ("1", "é", "True", "2.5"))
    for gold, label in [
        ("1.0", "1"),
        ("E\u0301", "é"),
        ("true", "True"),
        ("2.5", "2.5"),
        ("10", "1"),
    ]:
        graded(grades, labels, gold, labels.index(label), [0.25] * 4)
    assert (grades.figures()["accuracy"], grades.figures()["unknown_labels"]) == (1, ["10"])


def test_an_empty_text_is_labelled_with_a_warning(lm):
    done = lm.classify(["a", " "], ["sea", "fox"], prompt="{text}")
    codes = [[warning.code for warning in each.warnings] for each in done]
    assert codes == [["uninformative"], ["empty_text", "uninformative"]]
