"""Long, wide and deep tables are written whole, in far less memory than their rows would take."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.tiny import write_llama
from tests.tables.support import read_output, write_csv

MEASURED = """
import atexit
from logitd._entrypoints.cli.main import main

def peak():
    status = open("/proc/self/status").read()
    print(int(status.partition("VmHWM:")[2].split()[0]) // 1000)

atexit.register(peak)
main()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def peak_mb(*arguments):
    command = [sys.executable, "-c", MEASURED, "score", *map(str, arguments)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("suffix", ["parquet", pytest.param("jsonl.zst", marks=pytest.mark.slow)])
def test_a_long_row_repeats_a_long_cell_for_each_word(cli, suffix):
    """The cells come to 1.5 GB."""
    note = "a long note " * 5000
    write_csv("in.csv", [["note", "text"], [note, "the sea " * 12_500]])
    assert peak_mb("in.csv", "--by", "word", "-o", f"out.{suffix}") < 500
    if suffix == "parquet":
        written = pyarrow.parquet.ParquetFile("out.parquet")
        assert written.read(["position"])["position"].to_pylist() == list(range(25_000))
        assert written.read_row_group(written.num_row_groups - 1)["note"][-1].as_py() == note


def test_many_long_cells_pass_from_parquet_to_parquet(cli):
    """They come to 800 MB, in one row group."""
    bodies = pyarrow.array([f"{n} " + "sea " * 100_000 for n in range(2)])
    bodies = pyarrow.DictionaryArray.from_arrays([n % 2 for n in range(2000)], bodies)
    table = pyarrow.table({"text": ["a"] * 2000, "body": bodies})
    pyarrow.parquet.write_table(table, "in.parquet", store_schema=False)
    assert peak_mb("in.parquet", "-o", "out.parquet") < 600
    written = pyarrow.parquet.ParquetFile("out.parquet")
    assert written.metadata.num_rows == 2000
    last = written.read_row_group(written.num_row_groups - 1)["body"][-1].as_py()
    assert last == bodies[1].as_py()


def test_a_wide_table_is_guarded_and_written(cli):
    names = ["text", *(f"c{n}" for n in range(1535))]
    rows = [["the sea", *(f"{-n / 7}" for n in range(1534)), "=1"]] * 20
    assert peak_mb(write_csv("in.csv", [names, *rows]), "-o", "out.csv") < 400
    expected = [*rows[0][:-1], "'=1"]
    assert [list(row.values())[:1536] for row in read_output("out.csv")] == [expected] * 20


def test_a_whole_vocabulary_of_alternatives_goes_to_parquet(cli):
    model = write_llama("large", vocab_size=49_152)
    flags = [write_csv("in.csv", [["text"], ["the sea"], ["a"], ["ships"]]), "--model", model]
    flags += ["--by", "token", "--top-k", 49_152, "-o"]
    assert peak_mb(*flags, "out.parquet") < 500
    cli("score", *flags, "out.jsonl")
    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    for row, line in zip(read_output("out.parquet"), lines, strict=True):
        assert (row["top_ids"], row["top_logprobs"]) == (line["top_ids"], line["top_logprobs"])
        assert sorted(row["top_ids"]) == list(range(49_152))
