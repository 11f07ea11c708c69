"""`--group`: rows that are the pieces of one text."""

import pandas as pd
import pytest
from tokenizers import Tokenizer

from tests.batch.support import interrupted_after, write
from tests.support.tiny import CORPUS
from tests.tables.support import read_output, same, write_csv
from tests.tables.test_chats import lm, logprobs_of  # noqa: F401 - a fixture

# ruff: noqa: F811 - the fixture's name
NAMES = ["tokens", "logprob", "corrected_logprob", "surprisal", "entropy"]
STORIES = [CORPUS.split() * 2, ["The", "(", "sea", ")", "null", "1990"], ["Yes"]]
GROUPED = ["--field", "word", "--group", "item"]


def stories(name="in.tsv", texts=STORIES):
    rows = [
        [word, zone, item] for item, words in enumerate(texts) for zone, word in enumerate(words)
    ]
    return write_csv(name, [["word", "zone", "item"], *rows], delimiter="\t")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_word_has_its_values_in_the_joined_text(cli, lm, suffix):
    finished = cli(
        "score",
        stories(),
        *GROUPED,
        "--raw-csv" if suffix == "csv" else "--resume",
        "-o",
        f"out.{suffix}",
    )
    assert "3 groups, 0 failed" in finished.err
    expected = lm.score([" ".join(words) for words in STORIES]).to_pandas("word")
    assert expected["tokens"].sum() > lm.max_context
    for row, (_, word) in zip(read_output(f"out.{suffix}"), expected.iterrows(), strict=True):
        assert list(row)[:8] == ["word", "zone", "item", *NAMES]
        assert (row["word"], row["zone"]) == (word["word"], str(word["position"]))
        assert all(same(row[name], word[name]) for name in NAMES)


def test_a_region_is_the_sum_of_its_words(lm):
    regions = pd.Series(
        [" The keeper", "", "counted the ships ", " in", " the night."], list("abcde")
    )
    found = lm.score(regions, group=[7] * 5).to_pandas("word")
    words = lm.score("The keeper counted the ships in the night.").to_pandas("word")
    expected = words.groupby(list("aacccdee"))[NAMES[:4]].sum()
    assert found.drop("b")[NAMES[:4]].to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-6)
    assert (found["tokens"]["b"], found["surprisal"].isna().sum()) == (0, 1)


@pytest.mark.parametrize(
    ("pieces", "join"), [(["the", " ke", "eper ", "sea"], ""), (["今天", "下", "雨。"], None)]
)
def test_with_nothing_between_them_no_token_spans_two_and_none_is_corrected(
    lm, tiny_model, pieces, join
):
    encode = Tokenizer.from_file(f"{tiny_model}/tokenizer.json").encode
    parts = [encode(piece).ids for piece in pieces]
    values = iter(logprobs_of(tiny_model, [0, *(token for part in parts for token in part)])[0][1:])
    found = lm.score(pieces, group=[1] * len(pieces), join=join).to_pandas("word")
    assert found["tokens"].tolist() == list(map(len, parts))
    assert found["logprob"].tolist() == pytest.approx(
        [sum(next(values) for _ in p) for p in parts], abs=1e-4
    )
    assert found["corrected_logprob"].equals(found["logprob"])


def test_a_group_has_the_context_of_its_first_row_and_any_number_of_keys(cli, lm):
    rows = [
        {"item": 1, "kind": kind, "before": "The keeper", "text": word}
        for kind in "ab"
        for word in ("counted", 1990)
    ]
    flags = ["--group", "item", "--group", "kind", "--context", "before"]
    found = [row["surprisal"] for row in cli("score", write("in.jsonl", rows), *flags).results]
    assert (
        found == lm.score("The keeper counted 1990").to_pandas("word")["surprisal"][2:].tolist() * 2
    )


def test_a_missing_piece_fails_its_group_and_a_missing_key_the_file(cli):
    rows = [
        {"item": item, "word": word} for item, word in [(1, "a"), (1, None), (2, "b"), (2, "c")]
    ]
    results = cli("score", write("in.jsonl", rows), *GROUPED).results
    assert ["line 2 is not text" in row.get("error", "") for row in results] == [
        True,
        True,
        False,
        False,
    ]
    assert [row["tokens"] for row in results] == [None, None, 1, 1]
    finished = cli("score", write("in.jsonl", [*rows, {"word": "d"}]), *GROUPED, "--model", "./no")
    assert (finished.status, "in.jsonl:5 belongs to no --group" in finished.err) == (2, True)


def test_new_groups_resume_and_a_group_that_has_grown_does_not(cli):
    texts = [[f"w{number}", "sea"] for number in range(600)]
    cli("score", stories(texts=[*texts, ["a"]]), *GROUPED, "-o", "whole.csv")
    with interrupted_after(1):
        cli("score", stories(texts=texts), *GROUPED, "-o", "out.csv")
    resume = [*GROUPED, "-o", "out.csv", "--resume"]
    assert "(256 kept from before)" in cli("score", "in.tsv", *resume).err
    grown = stories(texts=[*texts[:-1], [*texts[-1], "a"]])
    assert "the input has changed" in cli("score", grown, *resume).err
    assert "(600 kept" in cli("score", stories(texts=[*texts, ["a"]]), *resume).err
    assert read_output("out.csv") == read_output("whole.csv")
