"""How `logitd score` scales with a table's rows, columns, texts and alternatives."""

import csv
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks.files import Usage, run_python
from benchmarks.harness import Row, Setup
from tests.support.tiny import CORPUS, write_llama

_FORMATS = ("parquet", "csv", "jsonl")


class Shape(NamedTuple):
    rows: int = 20
    columns: int = 2
    words: int = 4
    top_k: int = 0
    by: str = "document"


# Each is the larger of two runs. The smaller has a tenth of the field that is named.
_SHAPES = {
    "rows": ("200,000 short rows", Shape(rows=200_000)),
    "columns": ("200 rows of 15,360 columns", Shape(rows=200, columns=15_360)),
    "words": ("a document of 250,000 words, by word", Shape(rows=1, words=250_000, by="word")),
    "top_k": ("`--top-k 49152` on 20 rows", Shape(top_k=49_152, by="token")),
}


def score_table(setup: Setup, shape: Shape, suffix: str) -> Usage:
    source, output = setup.scratch / "rows.csv", setup.scratch / f"scored.{suffix}"
    choose, words = random.Random(shape.rows).choices, CORPUS.split()
    others = [f"{n / 7:.6f}" for n in range(shape.columns - 2)]
    with source.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", *(f"c{n}" for n in range(len(others)))])
        for number in range(shape.rows):
            writer.writerow([f"{number:07}", " ".join(choose(words, k=shape.words)), *others])
    # A cache that both runs fill, so that the memory which is compared is the runner's.
    flags = [*setup.flags(), "--cache-memory", "64MB", "--by", shape.by, "--top-k", shape.top_k]
    return run_python("-m", "logitd", "score", source, "-o", output, "--overwrite", *flags)


def _tiny(setup: Setup, **config: int) -> Setup:
    return replace(setup, model=str(write_llama(setup.scratch / "tiny-for-tables", **config)))


def _compared(setup: Setup, name: str, shape: Shape, field: str, suffix: str) -> Iterator[Row]:
    tenth = shape._replace(**{field: getattr(shape, field) // 10})
    few, many = score_table(setup, tenth, suffix), score_table(setup, shape, suffix)
    name = f"{name}, CSV to {suffix}, tiny model"
    yield Row(name, many.seconds, "s", "a tenth", few.seconds, at_most=11)
    # Only more rows leave a batch of output as it was.
    most = 1.3 if field == "rows" else 10
    yield Row(name, many.peak_mb, "MB", "a tenth", few.peak_mb, at_most=most)


def table_scaling(setup: Setup) -> Iterator[Row]:
    million = Shape(rows=1_000_000)
    yield from _compared(_tiny(setup), "a million short rows", million, "rows", "parquet")


def table_shapes(setup: Setup) -> Iterator[Row]:
    for field, (name, shape) in _SHAPES.items():
        tiny = _tiny(setup, vocab_size=shape.top_k) if shape.top_k else _tiny(setup)
        for suffix in _FORMATS:
            yield from _compared(tiny, name, shape, field, suffix)
