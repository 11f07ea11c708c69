import json

import numpy as np
import pytest
from scipy import optimize, special, stats

from logitd._protocol.errors import RequestError
from logitd._scoring.labels.calibration import Guarantee, calibrate
from tests.batch.support import interrupted_after, write
from tests.support.tiny import CORPUS
from tests.tables.support import read_output

pytestmark = pytest.mark.filterwarnings("ignore:uninformative")

LABELS = ("a", "b", "c")


def drawn(random, count, overconfidence=2.0):
    """A model's probabilities, the true ones, and labels drawn from those."""
    truth = special.softmax(3 * random.standard_normal((count, 3)), 1)
    given = special.softmax(overconfidence * (np.log(truth) - [1, 0, -1]), 1)
    return given, truth, (random.random((count, 1)) > truth.cumsum(1)[:, :-1]).sum(1)


def rows_of(given, gold):
    return list(zip(given.tolist(), gold.tolist(), strict=True))


def test_the_fit_has_the_least_log_loss():
    given, _, gold = drawn(np.random.default_rng(0), 3000)

    def fitted(values):
        return special.softmax(np.log(given) / values[0] + [*values[1:], 0], 1)

    def loss(values):
        return -np.log(fitted(values)[np.arange(3000), gold]).mean()

    best = optimize.minimize(loss, [1, 0, 0], method="Nelder-Mead", tol=1e-8).x
    found, warnings = calibrate(rows_of(given, gold), LABELS, None)
    assert (found.temperature, warnings) == (pytest.approx(best[0], rel=2e-3), [])
    assert (found.temperature, found.biases[0] - found.biases[2]) == pytest.approx((2, 2), rel=0.1)
    assert list(map(found.applied, given[:50].tolist())) == pytest.approx(
        fitted(best)[:50], abs=1e-3
    )


def test_rows_with_their_own_options_get_only_a_temperature():
    rows = [([0.9, 0.1], 0)] * 30 + [([0.9, 0.1], 1)] * 10 + [([1 / 3] * 3, 2)]
    found, _ = calibrate(rows, (), None)
    assert (found.biases, found.applied([0.9, 0.1])) == ([], pytest.approx([0.75, 0.25], abs=1e-3))


def test_rows_that_are_all_right_or_impossible_give_finite_odds():
    found, warnings = calibrate([([0.6, 0.4, 0], 0), ([0.4, 0.6, 0], 1)] * 5, LABELS, None)
    assert 0.9 < found.applied([0.6, 0.4, 0])[0] < 1
    assert [warning["code"] for warning in warnings] == ["label_unseen"]


@pytest.mark.parametrize(
    ("count", "error", "confidence", "is_misled"),
    [
        (150, 0.1, 0.9, False),
        pytest.param(600, 0.05, 0.9, False, marks=pytest.mark.slow),
        (90, 0.2, 0.8, True),
    ],
)
def test_the_kept_rows_exceed_the_error_no_more_often_than_promised(
    count, error, confidence, is_misled
):
    """A misled model is wrong where it is surest, so that a higher threshold is not safer."""
    random = np.random.default_rng(1)
    given, truth, _ = drawn(random, 20_000)
    if is_misled:
        truth[given.max(1) > 1 - 1e-9] = 1 / 3
    exceeded, kept = 0, []
    for _ in range(500):
        some = random.integers(len(given), size=count)
        gold = (random.random((count, 1)) > truth[some].cumsum(1)[:, :-1]).sum(1)
        order = np.argsort(gold)  # As a file that is sorted by its labels.
        found, _ = calibrate(
            rows_of(given[some][order], gold[order]), LABELS, Guarantee(error, confidence)
        )
        odds = special.softmax(np.log(given) / found.temperature + found.biases, 1)
        keeps = odds.max(1) >= found.threshold
        wrong = 1 - truth[np.arange(len(truth)), odds.argmax(1)]
        exceeded += keeps.any() and wrong[keeps].mean() > error
        kept.append(keeps.mean())
    assert exceeded / 500 <= 1 - confidence
    assert np.mean(kept) > 0.15


@pytest.mark.parametrize(
    ("error", "confidence"), [(0.05, 0.9), (0.1, 0.95), (0.3, 0.5), (0.2, 0.9)]
)
def test_the_fewest_rows_are_enough_if_all_are_right_and_one_less_is_refused(error, confidence):
    guarantee = Guarantee(error, confidence)
    rows = [([0.9, 0.1], 0)] * guarantee.fewest_rows
    assert calibrate(rows, (), guarantee)[0].threshold == 0
    tested = (len(rows) - 1) * 2 // 3
    assert stats.binom.cdf(0, tested, error) > 1 - confidence
    with pytest.raises(RequestError, match=f"at least {len(rows)} labelled rows"):
        calibrate(rows[1:], (), guarantee)


@pytest.mark.parametrize(("wrong", "words"), [(6, "It needs about"), (50, "wrong too often")])
def test_a_promise_that_cannot_be_made_abstains_and_says_what_it_needs(wrong, words):
    rows = [([0.9, 0.1], int(number < wrong)) for number in range(100)]
    found, (warning,) = calibrate(rows, (), Guarantee(0.08, 0.9))
    assert found.threshold > 1
    assert words in warning["message"]


def test_the_command_applies_what_it_prints_and_resumes_with_it(cli, lm, roomy_model):
    words, how = CORPUS.split(), {"labels": ["sea", "light"], "prompt": "{text}"}
    texts = [" ".join(words[n : n + size]) for size in (2, 3) for n in range(120)]
    raw = lm.classify(texts, **how).to_pandas()[["p_sea", "p_light"]].to_numpy()
    lean = stats.zscore(special.logit(raw[:, 1]))
    golds = lean + 0.5 * np.random.default_rng(0).standard_normal(240) > 0
    rows = [
        {"text": text, "gold": how["labels"][int(g)]} for text, g in zip(texts, golds, strict=True)
    ]
    flags = [
        write("in.jsonl", rows[::4]),
        "--labels",
        "sea,light",
        "--prompt",
        "{text}",
        "--gold",
        "gold",
    ]
    held = [row for number, row in enumerate(rows) if number % 4]
    flags += ["--calibrate", write("held.jsonl", held), "--max-error", 0.15, "--model", roomy_model]
    grades = json.loads(cli("classify", *flags, "--json", "-o", "whole.parquet").out)
    fitted, found = grades["calibration"], read_output("whole.parquet")
    odds = special.softmax(
        np.log(raw[::4]) / fitted["temperature"] + list(fitted["biases"].values()), 1
    )
    assert [row["p_light"] for row in found] == pytest.approx(odds[:, 1])
    keeps = odds.max(1) >= fitted["threshold"]
    assert [not row["abstain"] for row in found] == keeps.tolist()
    assert 0 < grades["kept"] == keeps.mean() < 1
    assert grades["kept_error"] == pytest.approx(np.mean((odds.argmax(1) != golds[::4])[keeps]))
    assert (
        f"temperature        {fitted['temperature']:g}\nbiases             sea"
        in cli("classify", *flags).out
    )

    with interrupted_after(2):
        cli("classify", *flags, "-o", "out.parquet")
    assert (
        "max_error was"
        in cli("classify", *flags, "--confidence", 0.8, "-o", "out.parquet", "--resume").err
    )
    assert (
        json.loads(cli("classify", *flags, "--json", "-o", "out.parquet", "--resume").out) == grades
    )
    assert read_output("out.parquet") == found
    called = lm.classify(rows[::4], **how, gold="gold", calibrate=held, max_error=0.15)
    assert (called.calibration, [not each.abstain for each in called]) == (fitted, keeps.tolist())


def test_examples_are_no_rows_to_calibrate_by(lm):
    rows = [(word, "sea" if n else "fox") for n, word in enumerate("abcdefghijklm")]
    found = lm.classify("a", ["sea", "fox"], prompt="{text}", examples=rows[:4], calibrate=rows)
    assert found.calibration["rows"] == 9
