"""python -m benchmarks.retrieval FILE: how well the likelihood of the query ranks, beside BM25.

FILE is WikiQA-test.tsv. It times nothing.
"""

import argparse
import csv
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from rank_bm25 import BM25Okapi

import logitd
from logitd._interface.options import DEFAULT_MODEL

Rows = list[dict[str, str]]
HEADER = "| ranked by | MAP | MRR | best is right |\n" + "| --- " * 4 + "|"


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def figures(scores: Sequence[float], rows: Rows) -> tuple[float, float, float]:
    """Ties are broken at random, as the answer is often a page's first sentence."""
    order = np.lexsort((np.random.default_rng(len(rows)).random(len(rows)), -np.array(scores)))
    ranks = 1 + np.flatnonzero([rows[place]["Label"] == "1" for place in order])
    return np.mean(np.arange(1, len(ranks) + 1) / ranks), 1 / ranks[0], ranks[0] == 1


def report(name: str, questions: list[Rows], score: Callable[[Rows], Sequence[float]]) -> None:
    each = np.array([figures(score(rows), rows) for rows in questions])
    errors = each.std(0, ddof=1) / len(each) ** 0.5
    cells = (f"{mean:.3f} ± {error:.3f}" for mean, error in zip(each.mean(0), errors, strict=True))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval")
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="int8")
    arguments = parser.parse_args()
    with arguments.file.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    groups = (list(group) for _, group in groupby(rows, lambda row: row["QuestionID"]))
    questions = [group for group in groups if any(row["Label"] == "1" for row in group)]
    places = {row["Sentence"]: None for row in rows}
    index = BM25Okapi(list(map(words, places)))
    numbers = {sentence: number for number, sentence in enumerate(places)}

    def bm25(rows: Rows) -> list[float]:
        asked = words(rows[0]["Question"])
        return index.get_batch_scores(asked, [numbers[row["Sentence"]] for row in rows])

    def likelihood(rows: Rows) -> list[float]:
        results = lm.rerank(rows[0]["Question"], [row["Sentence"] for row in rows]).results
        return [each.logprob for each in sorted(results, key=lambda each: each.index)]

    print(f"{len(questions)} questions, {sum(map(len, questions))} sentences\n\n{HEADER}")
    report("chance", questions, lambda rows: [0] * len(rows))
    report("BM25", questions, bm25)
    with logitd.load(arguments.model, backend="cpu", dtype=arguments.dtype) as lm:
        report(arguments.model, questions, likelihood)


if __name__ == "__main__":
    main()
