"""`logitd score` on a large table."""

import csv
import random
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.files import Usage, run_python
from benchmarks.harness import Row, Setup
from tests.support.tiny import CORPUS, write_llama


def score_rows(setup: Setup, count: int) -> Usage:
    source, output = setup.scratch / "rows.csv", setup.scratch / "rows.parquet"
    choose, words = random.Random(count).choices, CORPUS.split()
    with source.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows([f"{n:07}", " ".join(choose(words, k=4))] for n in range(count))
    # A cache that both runs fill, so that the memory which is compared is the runner's.
    flags = [*setup.flags(), "--cache-memory", "64MB"]
    return run_python("-m", "logitd", "score", source, "-o", output, "--overwrite", *flags)


def table_scaling(setup: Setup, count: int = 1_000_000) -> Iterator[Row]:
    tiny = replace(setup, model=str(write_llama(setup.scratch / "tiny-for-tables")))
    few, many = score_rows(tiny, count // 10), score_rows(tiny, count)
    name, against = f"{count:,} short rows, CSV to Parquet, tiny model", f"{count // 10:,} rows"
    yield Row(name, many.seconds, "s", against, few.seconds, at_most=11)
    yield Row(name, many.peak_mb, "MB", against, few.peak_mb, at_most=1.3)
