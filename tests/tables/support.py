import csv
import gzip
import json
import math
from contextlib import closing
from pathlib import Path

import pyarrow
import pyarrow.parquet

from logitd._tables.corpus import Corpus
from logitd._tables.readers.base import TableOptions
from logitd._tables.source import InputFile

FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "csv", "tsv", "parquet"]


def read_rows(path, **options):
    """The corpus of one file, and its rows."""
    with closing(InputFile(str(path), options.get("encoding"))) as source:
        corpus = Corpus([source], TableOptions(**options), 8 << 20)
        count, rows = len(list(corpus.survey())), list(corpus.rows())
        assert count == len(rows)
        return corpus, rows


def write_csv(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def read_output(path):
    """By libraries other than the one that wrote it."""
    name, data = str(path), Path(path).read_bytes()
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(pyarrow.BufferReader(data)).to_pylist()
    if name.endswith(("csv", "tsv")):
        with Path(path).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="," if name.endswith("csv") else "\t"))
    if name.endswith(".gz"):
        data = gzip.decompress(data)
    elif name.endswith(".zst"):
        data = pyarrow.input_stream(pyarrow.py_buffer(data), compression="zstd").read()
    return [json.loads(line, parse_constant=not_json) for line in data.splitlines()]


def not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def same(cell, value):
    """Whether a cell of any format holds the value."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return cell in (None, "")
    if isinstance(cell, str) and not isinstance(value, str):
        return json.loads(cell) == value
    return cell == value
