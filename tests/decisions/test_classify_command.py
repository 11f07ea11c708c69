import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.batch.support import interrupted_after

LABELS = ["sea", "fox, red"]
GOLD = ["sea", "Fox, red ", "sea", "", "gull\x1b", "fox, red"] * 7
TEXTS = [f"The keeper counted {number} ships." for number in range(len(GOLD))]
ASKED = ["in.csv", "--field", "note", "--labels", 'sea, "fox, red"']
QUESTION = [*ASKED, "--question", "Which?"]


@pytest.fixture
def run(cli, roomy_model):
    with open("in.csv", "w", newline="") as file:
        rows = [["note", "label"], *zip(TEXTS, GOLD, strict=True), ["sea " * 5000, "sea"]]
        csv.writer(file).writerows(rows)
    return lambda *arguments: cli("classify", "--model", roomy_model, *arguments)


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        (["--question", "Which?", "--orderings", 1], {"question": "Which?", "orderings": 1}),
        (["--prompt", r"{text}\nMood\\n:"], {"prompt": "{text}\nMood\\n:"}),
    ],
)
def test_rows_gain_a_label_and_its_odds(run, lm, flags, how):
    finished = run(*ASKED, *flags)
    *rows, failed = finished.results
    for name, values in lm.classify(TEXTS, LABELS, **how).to_pandas().iloc[:, 2:].items():
        assert [row[name] for row in rows] == values.tolist()
    assert [row["input_label"] or "" for row in rows] == GOLD
    assert (finished.status, failed["label"]) == (1, None)
    assert "too long" in failed["error"]
    assert "`input`" not in failed["error"]


def test_the_grades_are_those_of_the_rows_written(run):
    report = run(*QUESTION, "--gold", "label", "-o", "out.csv").out
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))[:-1]
    rows = [row for row in rows if row["input_label"].strip().lower() in LABELS]
    gold = np.array([LABELS.index(row["input_label"].strip().lower()) for row in rows])
    odds = np.array([[float(row[f"p_{label}"]) for label in LABELS] for row in rows])
    assert f"accuracy           {np.mean(odds.argmax(1) == gold):.1%}\n" in report
    assert f"log loss           {-np.log(odds[range(28), gold]).mean():.4f}\n" in report
    counts = np.bincount(odds.argmax(1)[gold == 1], minlength=2)
    assert "commonest label    50.0%\n" in report
    assert report.splitlines()[9].split() == ["fox,", "red", *map(str, counts)]
    assert report.splitlines()[10:] == [
        "Left out: 7 rows with no gold label.",
        r"Left out: 7 rows with a gold label that is not in --labels, such as 'gull\x1b'.",
        "Left out: 1 row that failed.",
    ]


def test_the_summary_counts_the_rows_that_say_little_and_says_what_to_try(run):
    finished = run(*QUESTION, "-o", "out.csv")
    assert "Uninformative: 42 of 43 rows." in finished.err
    assert "labelled examples" in finished.err.splitlines()[-1]
    assert "spread" in Path("out.csv").read_text().splitlines()[0]


def test_a_resumed_run_grades_every_row(run):
    graded = [*QUESTION, "--gold", "label", "--json"]
    whole = run(*graded, "-o", "whole.csv")
    with interrupted_after(1):
        assert run(*graded, "-o", "out.csv").status == 130
    assert run(*ASKED, "--question", "What?", "-o", "out.csv", "--resume").status == 2
    for _ in "unfinished", "finished":
        resumed = run(*graded, "-o", "out.csv", "--resume")
        assert "kept from before" in resumed.err
        assert resumed.out == whole.out
    assert json.loads(whole.out)["graded"] == 28
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--question", "a", "--prompt", "{text}"], "either --question"),
        (["--prompt", "Mood:"], "--prompt needs {text}"),
        (["--question", "a", "--labels", "a,b, a"], "--labels has 'a' twice"),
        (["--question", "a", "--labels", "a,A"], "only in case"),
        (["--question", "a", "--labels", "a,b,"], "--labels has an empty one"),
        (["--question", "a", "--labels", "a\nb"], "--labels should be one line"),
        (["--question", "a", "--labels", ""], "--labels should have 2"),
        (["--question", "a", "--gold", "lable"], "Did you mean 'label'?"),
        (["--question", "a", "--json"], "needs --gold"),
        (["--prompt", "{text}\\nA. {lable}"], "{lable} names no column. Did you mean {label}?"),
        (["--prompt", "Is it {label}?"], "--prompt needs {text}"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(run, cli, flags, words):
    finished = cli("classify", *ASKED, *flags, "--model", "./missing")
    assert (finished.status, finished.out) == (2, "")
    assert words in finished.err
