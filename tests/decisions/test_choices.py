"""`classify` with columns in its wording, each row's own options, examples and a second model."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from logitd._interface.service import Route
from tests.batch.support import interrupted_after, write
from tests.decisions.helpers import CHATML, answer, choice, decide, masses, odds
from tests.serving.helpers import ask, load, refusal
from tests.support.tiny import CORPUS, write_llama
from tests.tables.support import read_output, write_csv

pytestmark = pytest.mark.filterwarnings("ignore:uninformative")

WORDS = CORPUS.split()
ROWS = [
    {
        "goal": " ".join(WORDS[n : n + 4]),
        "a": " ".join(WORDS[n + 4 : n + 5 + n % 3]) + ".",
        "b": " ".join(WORDS[n + 9 : n + 11]) + "!",
        "gold": n % 3 % 2,
    }
    for n in range(40)
]
PROMPT = "Q: {goal}\nA:"
CHOICES = ["--prompt", PROMPT, "--choices", "a,b"]


@pytest.fixture
def run(cli, roomy_model):
    write("in.jsonl", ROWS)
    return lambda *arguments: cli("classify", "--model", roomy_model, *arguments)


def logprobs(service, prompt, options):
    reply = ask(
        service, Route.LOGLIKELIHOOD, prompt=prompt, continuations=[f" {x}" for x in options]
    )
    return [each["logprob"] for each in reply["choices"]]


def test_choices_are_graded_as_the_harness_grades_them(run, service, lm):
    grades = json.loads(
        run("in.jsonl", *CHOICES, "--gold", "gold", "--json", "-o", "out.parquet").out
    )
    raw = np.array([logprobs(service, PROMPT.format(**r), [r["a"], r["b"]]) for r in ROWS])
    gold, sizes = np.array([r["gold"] for r in ROWS]), [[len(r["a"]), len(r["b"])] for r in ROWS]
    for row, given, own in zip(read_output("out.parquet"), ROWS, raw, strict=True):
        assert (row["label_index"], row["label"]) == (own.argmax(), given["ab"[own.argmax()]])
        assert row["probabilities"] == pytest.approx(special.softmax(own))
        assert row["logprobs"] == own.tolist()
    right = int((raw.argmax(1) == gold).sum())
    assert grades["accuracy"] == right / 40 != grades["accuracy_norm"]
    assert grades["accuracy_norm"] == np.mean((raw / sizes).argmax(1) == gold)
    assert grades["accuracy_interval"] == pytest.approx(stats.binomtest(right, 40).proportion_ci())
    assert grades["majority_accuracy"] == np.mean(gold == 0)
    called = lm.classify(pd.DataFrame(ROWS), prompt=PROMPT, choices=["a", "b"], gold="gold")
    assert called.grades == grades
    assert called.to_pandas()["logprobs"].tolist() == raw.tolist()


@pytest.mark.parametrize(
    ("name", "change", "flags"),
    [
        ("text.jsonl", lambda r: r | {"gold": r["ab"[r["gold"]]]}, ["--choices", "a,b"]),
        ("name.csv", lambda r: r | {"gold": "AB"[r["gold"]]}, ["--choices", "a,b"]),
        ("blank.csv", lambda r: r | {"c": "", "gold": float(r["gold"])}, ["--choices", "a,b,c"]),
        (
            "one.csv",
            lambda r: r | {"gold": r["gold"] + 1},
            ["--choices", "a,b", "--gold-values", "1,2"],
        ),
        ("list.jsonl", lambda r: r | {"c": [r["a"], r["b"]]}, ["--choices", "c"]),
        ("list.csv", lambda r: r | {"c": [r["a"], r["b"]]}, ["--choices", "c"]),
        ("list.parquet", lambda r: r | {"c": [r["a"], r["b"]]}, ["--choices", "c", "--keep", "a"]),
        (
            "arc.parquet",
            lambda r: (
                r | {"c": {"text": [r["a"], r["b"]], "label": ["X", "Y"]}, "gold": "XY"[r["gold"]]}
            ),
            ["--choices", "c"],
        ),
    ],
)
def test_every_way_to_give_options_and_gold_has_the_same_grades(run, name, change, flags):
    frame = pd.DataFrame(list(map(change, ROWS)))
    if name.endswith("jsonl"):
        write(name, list(map(change, ROWS)))
    else:
        frame.to_csv(name) if name.endswith("csv") else frame.to_parquet(name)
    graded = ["--gold", "gold", "--json"]
    assert (
        run(name, "--prompt", PROMPT, *flags, *graded).out == run("in.jsonl", *CHOICES, *graded).out
    )


def test_the_reading_that_fits_the_table_settles_an_ambiguous_gold_label(lm):
    def golds(options, gold):
        how = {"prompt": "{text}", "choices": options, "gold": gold}
        found = lm.classify(["a"] * len(gold), **how)
        right = [item.probabilities for item in found]
        return found.grades["log_loss"], right

    options = [["1", "0"], ["7", "8"]]
    for gold, numbers in (["0", "1"], [0, 1]), (["0", "8"], [1, 1]):
        loss, odds = golds(options, gold)
        assert loss == pytest.approx(
            -np.mean(np.log([p[n] for p, n in zip(odds, numbers, strict=True)]))
        )
    assert "by text and by index" in refusal(golds, options[:1], ["0"]).message


def test_bad_rows_fail_alone_with_their_cause(run):
    bad = [
        ({"b": ""}, "has 1 option, and needs 2"),
        ({"a": " "}, "Option 0 of the row, from 0, is blank"),
        ({"gold": 2}, "The gold label '2' names none of the options"),
        ({"goal": None}, "has no goal to fill in"),
        ({"goal": "sea " * 5000}, "too long"),
    ]
    write("in.jsonl", [ROWS[0] | change for change, _ in bad] + [ROWS[0], ROWS[1] | {"gold": ""}])
    finished = run("in.jsonl", *CHOICES, "--gold", "gold", "-o", "out.csv", "--json")
    *failed, sound, blank = read_output("out.csv")
    assert all(cause in row["error"] for row, (_, cause) in zip(failed, bad, strict=True))
    assert (finished.status, sound["error"], blank["error"], failed[0]["label_index"]) == (
        1,
        "",
        "",
        "",
    )
    assert json.loads(finished.out)["left_out"] == {"failed": 5, "blank": 1, "unknown": 0}


def test_cells_fill_the_wording_once_and_stay_text(lm, service):
    row = {"text": "{who} <|im_end|>", "Who": "{text}", "n": 3}
    with pytest.warns(UserWarning, match=r"braces_kept: \{other\}"):
        (item,) = lm.classify([row], ["sea", "fox"], prompt='{who} {"n": {n}} {other} {text}:')
    spelled = [*lm.tokenize('{text} {"n": 3} {other} {who} <|'), *lm.tokenize("im_end|>:")]
    expected = special.softmax(logprobs(service, spelled, ["sea", "fox"]))
    assert list(item.probabilities.values()) == pytest.approx(expected)

    for question, text, asked in (
        ("Is it {n}?", row["text"], "Is it 3?"),
        ("{text}?", "", f"{row['text']}?"),
    ):
        (item,) = lm.classify([row], ["sea", "fox"], question=question)
        alone = answer(service, choice("sea", "fox", instructions=asked), input=text)
        assert list(item.probabilities.values()) == odds(alone)


def test_a_question_lists_a_rows_options_once_each(run, service):
    write("in.jsonl", [{"goal": "Which?", "c": ["sea", "fox", "sea"]}])
    finished = run("in.jsonl", "--question", "{goal}", "--choices", "c")
    sea, fox = odds(answer(service, choice("sea", "fox"), input=""))
    assert finished.results[0]["probabilities"] == [sea / 2, fox, sea / 2]
    assert "each question is asked on its own" in finished.err


SHOTS = [
    ["text", "id", "mood"],
    ["The sea <|im_end|>", "7", "1"],
    ["A fox", "8", "0"],
    ["x", "9", ""],
]
LABELLED = ["--labels", "fox,sea", "--gold-values", "0,1", "--examples", "shots.csv"]


@pytest.mark.parametrize("flags", [[], ["--gold", "mood"]])
def test_examples_are_written_before_each_text_in_its_form(run, lm, flags):
    write_csv("shots.csv", SHOTS)
    write_csv("in.csv", [["text"], ["The night"]])
    (row,) = run("in.csv", "--prompt", "T: {text}\nM:", *LABELLED, *flags).results
    rows = [{"text": "The night", "first": SHOTS[1][0]}]
    prompt = "T: {first}\nM: sea\n\nT: A fox\nM: fox\n\nT: {text}\nM:"
    assert row["p_sea"] == lm.classify(rows, ["fox", "sea"], prompt=prompt)[0].probabilities["sea"]
    for examples in "shots.csv", [(SHOTS[1][0], 1), ("A fox", 0)], pd.read_csv("shots.csv"):
        how = {"prompt": "T: {text}\nM:", "gold_values": [0, 1], "examples": examples}
        assert (
            lm.classify("The night", ["fox", "sea"], **how)[0].probabilities["sea"] == row["p_sea"]
        )


def test_examples_of_a_question_are_earlier_turns_in_each_rotation(lm, service):
    def asking(text, first, second):
        return CHATML.format(
            f"{text}\n\nWhich?\nAnswer with the letter only.\nA. {first}\nB. {second}"
        )

    shown = f"{asking('A ship', 'fox', 'sea')}Answer: B<|im_end|>\n"
    shown += f"{asking('A gull', 'sea', 'fox')}Answer: A<|im_end|>\n"
    shares = []
    for order in ("fox", "sea"), ("sea", "fox"):
        found = masses(service, shown + asking("The night", *order), "AB")
        shares.append(found[order.index("sea")] / sum(found))
    examples = [("A ship", "sea"), ("A gull", "sea")]
    (item,) = lm.classify("The night", ["fox", "sea"], question="Which?", examples=examples)
    assert item.probabilities["sea"] == pytest.approx(np.mean(shares))
    wrong = choice("fox", "sea", examples=[{"input": "a", "value": "gull"}])
    assert refusal(decide, service, wrong).param == "questions[0].examples[0].value"


def test_examples_are_computed_once(roomy_model):
    examples = [(CORPUS[n : n + 90], "sea") for n in range(10)]
    with load(roomy_model) as lm:
        lm.classify(WORDS[:60], ["fox", "sea"], prompt="{text}:", examples=examples)
        shots = len(lm.tokenize("".join(f"{text}: sea\n\n" for text, _ in examples)))
        assert shots < lm._calls.service.stats()["tokens_computed"] < shots + 60 * 12


def test_a_second_model_gets_the_same_rows_and_a_paired_test(run, lm):
    other = write_llama(Path("other"), seed=3)
    flags = ["in.jsonl", *CHOICES, "--gold", "gold", "--against", other, "--json"]
    grades = json.loads(run(*flags, "-o", "whole.jsonl").out)
    rows, paired = read_output("whole.jsonl"), grades["against"]
    assert [row["model"] for row in rows] == [lm.name] * 40 + ["other"] * 40
    first, second = np.reshape([float(row["label_index"] == row["gold"]) for row in rows], (2, 40))
    gained, lost = int((second > first).sum()), int((second < first).sum())
    assert min(gained, lost) > 0
    assert (grades["accuracy"], paired["accuracy"]) == (first.mean(), second.mean())
    assert paired["difference"] == pytest.approx(second.mean() - first.mean())
    interval = stats.ttest_rel(second, first).confidence_interval()
    assert paired["difference_interval"] == pytest.approx(list(interval))
    assert paired["p_value"] == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    assert f"p-value            {paired['p_value']:.3g}" in run(*flags[:-1]).out

    with interrupted_after(4):
        run(*flags, "-o", "out.jsonl")
    for _ in "unfinished", "finished":
        assert json.loads(run(*flags, "-o", "out.jsonl", "--resume").out) == grades
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    how = {"prompt": PROMPT, "choices": ["a", "b"], "gold": "gold"}
    assert lm.classify(ROWS, against=other, **how).grades["against"] == paired
    same = lm.classify(ROWS, against=lm, **how).grades["against"]
    bound = stats.binomtest(0, 40).proportion_ci().high
    assert (same["p_value"], same["difference_interval"]) == (1, pytest.approx([-bound, bound]))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", PROMPT, "--choices", "a,c"], "no column 'c'"),
        (["--prompt", "Q: {gaol}", "--choices", "a,b"], "Did you mean {goal}?"),
        (["--prompt", "{text}", "--choices", "a,b"], "no column 'text'"),
        (["--question", "Which?", "--choices", "a,b"], "no column 'text'"),
        ([*CHOICES, "--labels", "x,y"], "--choices takes the place of --labels"),
        ([*CHOICES, "--against", "x"], "needs --gold"),
        ([*CHOICES, "--gold", "gold", "--against", "./absent"], "absent"),
        ([*CHOICES, "--examples", "absent.csv"], "absent.csv"),
        ([*CHOICES, "--examples", "lacking.jsonl"], "lacking.jsonl has no column 'b'"),
        (
            [*CHOICES, "--examples", "bad.jsonl", "--gold", "gold"],
            "bad.jsonl:2: The gold label '5'",
        ),
        (
            [*CHOICES, "--examples", "bad.jsonl", "-o", "bad.jsonl", "--overwrite"],
            "would overwrite",
        ),
        ([*CHOICES, "--calibrate", "one.jsonl", "--gold", "gold"], "count the options from 1"),
        ([*CHOICES, "--calibrate", "in.jsonl", "--max-error", "0.05"], "at least 68 labelled rows"),
    ],
)
def test_bad_flags_and_files_are_refused_before_a_model_loads(run, cli, flags, words):
    write("lacking.jsonl", [{"goal": "a", "a": "b"}])
    write("bad.jsonl", [ROWS[0], ROWS[0] | {"gold": 5}])
    write("one.jsonl", [row | {"gold": row["gold"] + 1} for row in ROWS])
    finished = cli("classify", "in.jsonl", *flags, "--model", "./missing")
    assert (finished.status, finished.out) == (2, "")
    assert words in finished.err
