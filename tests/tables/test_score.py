"""`logitd score`: its figures, and what passes through to each format."""

import datetime
import decimal
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import logitd
from logitd._tables import parquet_writer, writers
from tests.batch.support import write
from tests.compare.support import SMALL
from tests.support.tiny import CORPUS
from tests.tables.support import FORMATS, read_output, same, write_csv

TEXTS = ["the keeper,  né 🙂", "", CORPUS[:200], "ships"]
BY = {"document": [], "word": [], "token": ["--top-k", 2]}


@pytest.fixture(scope="module")
def scored(tiny_model):
    with logitd.load(tiny_model, **SMALL) as lm:
        return lm.score(TEXTS, top_k=2, window=32)


@pytest.mark.parametrize(
    ("by", "suffix"),
    [("document", suffix) for suffix in FORMATS]
    + [(by, suffix) for by in ("word", "token") for suffix in ("jsonl", "csv", "parquet")],
)
def test_every_format_has_the_bits_of_python(cli, scored, by, suffix):
    rows = [[f"00{n}", text] for n, text in enumerate(TEXTS)]
    write_csv("in.csv", [["item", "Text"], ["bad", "a", "b"], *rows])
    raw = ["--raw-csv"] * suffix.endswith("sv")
    finished = cli(
        "score", "in.csv", "--by", by, *BY[by], "--window", 32, "-o", f"o.{suffix}", *raw
    )
    assert (finished.status, finished.out) == (1, "")
    assert "in.csv:1 failed: The row has 3 cells" in finished.err
    bad, *found = read_output(f"o.{suffix}")
    assert (bad["item"], "3 cells" in bad["error"], same(bad["logprob"], None)) == ("bad", 1, 1)
    assert ("Text" in bad) == ("file" in bad) == (by == "document")
    if by != "document":
        (empty,) = (row for row in found if row["item"] == "001")
        assert same(empty["position"], None)
        found.remove(empty)
    expected = scored.to_pandas(by=by)
    names = [name for name in expected if name in found[0]]
    assert set(found[0]) - set(names) <= {"item", "Text", "file", "line", "warnings", "error"}
    for row, values in zip(found, expected.to_dict("records"), strict=True):
        assert same(row.get("error"), None)
        for name in names:
            value = values[name].tolist() if hasattr(values[name], "tolist") else values[name]
            assert same(row[name], value), name


def test_a_document_has_the_fields_of_perplexity_which_reads_tables_too(cli):
    write_csv("in.csv", [["id", "body"], ["007", "the sea"], ["8", "a ship"]], delimiter=";")
    rows = cli("score", "in.csv", "--field", "body").results
    cli("score", "in.csv", "--field", "body", "-o", "in.parquet")
    lines = cli("perplexity", "in.csv", "--field", "body", "-o", "-").results
    assert [line["id"] for line in lines] == ["007", "8"]
    assert all(row.items() > line.items() for row, line in zip(rows, lines, strict=True))
    again = cli("perplexity", "in.parquet", "--field", "body", "-o", "-").results
    assert again == [line | {"file": "in.parquet"} for line in lines]
    assert "has no column 'text'" in cli("perplexity", "in.parquet").err


def test_the_types_of_parquet_pass_through(cli):
    columns = {
        "text": ["a", "b"],
        "small": pyarrow.array([-1, None], "int8"),
        "large": pyarrow.array([2**64 - 1, 0], "uint64"),
        "single": pyarrow.array([0.1, float("inf")], "float32"),
        "money": [decimal.Decimal("12345678901234567890.10"), None],
        "day": [datetime.date(2024, 1, 31), None],
        "moment": pyarrow.array([1_700_000_000_123_456_789, None], "timestamp[ns]"),
        "local": pyarrow.array([1_700_000_000_000, None], pyarrow.timestamp("ms", "Asia/Kolkata")),
        "took": pyarrow.array([90, None], "duration[s]"),
        "blob": [b"\xff\0\\", b""],
        "tags": [["a, 'b'", None, "NULL"], []],
        "meta": [{"x": 1.5, 'a "b"': "\n"}, None],
        'it\'s "odd"': [True, False],
    }
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, "in.parquet")
    for suffix in "parquet", "jsonl", "csv":
        assert cli("score", "in.parquet", "-o", f"out.{suffix}").status == 0
    assert pyarrow.parquet.read_table("out.parquet", columns=list(columns)).equals(table)
    first, second = read_output("out.jsonl")
    assert (first["large"], first["day"], second["single"]) == (2**64 - 1, "2024-01-31", None)
    assert (first["tags"], first["meta"]) == (columns["tags"][0], columns["meta"][0])
    assert (first["moment"], first["local"]) == (
        "2023-11-14 22:13:20.123456789",
        "2023-11-15 03:43:20+05:30",
    )
    first, second = read_output("out.csv")
    assert (first["money"], second["single"]) == ("12345678901234567890.10", "Infinity")


@pytest.mark.parametrize(("unit", "time"), [("ns", 1_700_000_000_123_456_789), ("us", 25 * 10**16)])
def test_an_int96_time_keeps_its_nanoseconds_or_its_distant_year(cli, unit, time):
    table = pyarrow.table({"text": ["a"], "at": pyarrow.array([time], pyarrow.timestamp(unit))})
    pyarrow.parquet.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    cli("score", "in.parquet", "-o", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet")["at"] == table["at"]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_only_the_columns_to_keep_pass_through(cli, name):
    columns = {"a": ["1"], "text": ["the sea"], "B": ["2"], "c": ["3"]}
    write_csv("in.csv", zip(*([name, *cells] for name, cells in columns.items()), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    (row,) = cli("score", name, "--keep", "b, a").results
    assert list(row.items())[:3] == [("B", "2"), ("a", "1"), ("file", name)]
    assert cli("score", name, "--keep", "text", "--by", "word").results[1]["text"] == "the sea"
    assert list(cli("score", name, "--keep", "", "--by", "word").results[0])[:2] == ["file", "line"]
    assert "no column 'd'. It has" in cli("score", name, "--keep", "d").err


def test_a_folder_gives_its_text_files_in_order_of_name(cli):
    Path("texts/deeper").mkdir(parents=True)
    files = {
        "b.txt": b"a ship",
        "a": b"the sea",
        ".hidden": b"a",
        "p.png": b"\x89PNG\0",
        "m.csv": b"n",
    }
    for name, data in files.items():
        Path("texts", name).write_bytes(data)
    for _ in range(2):
        finished = cli("score", "texts", "-o", "texts/out", "--resume")
        assert [row["id"] for row in read_output("texts/out")] == ["texts/a", "texts/b.txt"]
        assert "of another kind: 3, from 'texts/deeper'" in finished.err
    assert "no text files" in cli("score", "texts/deeper").err


def test_classify_asks_what_a_text_of_several_lines_is(cli):
    Path("in.txt").write_text("the sea\n\na ship\n")
    command = ["classify", "in.txt", "--labels", "a,the", "--prompt", "{text} and"]
    assert "Pass --lines" in cli(*command).err
    assert [row["text"] for row in cli(*command, "--lines").results] == ["the sea", "a ship"]
    assert [row["id"] for row in cli(*command, "--whole").results] == ["in.txt"]


def test_the_types_of_jsonl_pass_through(cli):
    lines = [
        {"text": "a", "n": 1, "x": 1, "ids": [], "m": {"a": None}, "any": "7", "big": 2**70},
        {"text": "b", "n": 2**62, "x": 0.5, "ids": [1], "m": {"a": "b"}, "any": 7, "late": True},
    ]
    write("in.jsonl", [*lines, '{"text": "c", "x": NaN}', '{"text": 3}', "{oops"])
    *rows, nan, number, broken = cli("score", "in.jsonl").results
    assert [dict(list(row.items())[:7]) for row in rows] == lines
    assert (nan["x"], "error" in nan) == (None, False)
    assert (number["text"], number["error"]) == (3, "text must be a string, and is a number.")
    assert (broken["line"], broken["tokens"], "not valid JSON" in broken["error"]) == (5, None, 1)
    cli("score", "in.jsonl", "-o", "out.parquet")
    for row, line in zip(read_output("out.parquet"), lines, strict=False):
        for name in "any", "big":
            row[name] = row[name] and json.loads(row[name])
        assert {name: row[name] for name in line} == line


def test_files_with_different_columns_make_one_table(cli):
    write_csv("a.csv", [["Text", "word", "Error", "input_word"], ["the", "w", "e", "i"]])
    write("b.jsonl", [{"n": 7, "text": "sea"}])
    Path("c.txt").write_text("ship")
    assert cli("score", "a.csv", "b.jsonl", "c.txt", "--by", "word", "-o", "o.parquet").status == 0
    rows = read_output("o.parquet")
    names = ["input_input_word", "input_Error", "input_word", "n", "id", "file", "line"]
    assert list(rows[0])[:7] == names
    assert [[row[name] for name in (*names[:6], "word")] for row in rows] == [
        ["w", "e", "i", None, None, "a.csv", "the"],
        [None, None, None, 7, None, "b.jsonl", "sea"],
        [None, None, None, None, "c.txt", "c.txt", "ship"],
    ]


def test_formulas_are_guarded_and_numbers_are_not(cli):
    risky = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "- a\nb"]
    safe = ["-5", "+1.5e-3", "-1,5", "-5%", "-", "a=b", "'x", "007", "NA", ""]
    write_csv("in.csv", [["=name", "text"], *([cell, "=a"] for cell in risky + safe)])
    assert "start with ': 23. " in cli("score", "in.csv", "-o", "o.tsv").err
    rows = read_output("o.tsv")
    assert [row["'=name"] for row in rows] == [f"'{cell}" for cell in risky] + safe
    assert (rows[0]["text"], float(rows[0]["logprob"]) < 0) == ("'=a", True)
    for flags in ["o.csv", "--raw-csv"], ["o.parquet"]:
        assert "formula" not in cli("score", "in.csv", "-o", *flags).err
        assert [row["=name"] for row in read_output(flags[0])] == risky + safe


def test_batches_join_in_order_even_where_all_of_one_failed(cli, monkeypatch):
    monkeypatch.setattr(writers, "_PART_BYTES", 99_999)
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", 1)
    write("in.jsonl", [{"n": n, "text": "a" if 256 <= n < 2900 else None} for n in range(3000)])
    cli("score", "in.jsonl", "--by", "token", "--top-k", 1, "-o", "o.parquet")
    assert [
        (row["n"], not row["error"], bool(row["top_ids"])) for row in read_output("o.parquet")
    ] == [(n, *[256 <= n < 2900] * 2) for n in range(3000)]


def test_no_rows_give_a_table_of_no_rows(cli):
    write_csv("in.csv", [["id", "text"]])
    assert cli("score", "in.csv", "--by", "word", "-o", "o.parquet").status == 0
    table = pyarrow.parquet.read_table("o.parquet")
    assert (table.num_rows, table.column_names[:3]) == (0, ["id", "position", "word"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--field", "body"], "It has 'id', 'text'."),
        (["b.jsonl"], "b.jsonl has no column 'text'. It has 'body'."),
        (["--top-k", 2], "needs --by token"),
        (["--top-k", 999, "--by", "token"], "--top-k should be"),
        (["--min-k", 20], "--min-k is a share"),
        (["--min-k", 0.5, "--by", "word"], "needs --by document"),
        (["--prefix-token", "two tokens", "-o", "new.csv"], "--prefix-token"),
        (["-o", "o.xlsx"], "which format"),
        (["-o", "o.parqet"], "which format"),
        (["-o", "o.parquet", "--raw-csv"], "always exact"),
        (["-o", "in.csv", "--overwrite"], "overwrite the input"),
        (["-o", "link.csv", "--resume"], "overwrite the input"),
        (["-o", "mine.csv"], "mine.csv exists"),
        (["-o", "mine.csv", "--resume"], "missing or damaged"),
        (["-o", "notes.csv"], "not an earlier resume file"),
        (["--resume"], "needs the file"),
    ],
)
def test_refusals_name_their_cause_and_change_nothing(cli, flags, cause):
    write_csv("in.csv", [["id", "text"], [1, "a"]])
    Path("link.csv").symlink_to("in.csv")
    for name in "b.jsonl", "mine.csv", "notes.csv.resume":
        write(name, [{"body": "mine"}])
    before = {file: file.read_bytes() for file in Path().iterdir()}
    finished = cli("score", "in.csv", *flags)
    assert (finished.status, finished.out) == (2, "")
    assert cause in finished.err
    assert before == {file: file.read_bytes() for file in Path().iterdir()}


class Screen(io.StringIO):
    def isatty(self):
        return True


def on_screen(cli, monkeypatch, *flags):
    # Always the same terminal, as rich keeps a style's codes for the life of the process.
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    cli("score", "in.jsonl", *flags)
    return screen.getvalue()


def test_a_terminal_gets_coloured_text_and_a_table(cli, monkeypatch):
    hostile = "[red]a\x1b[2Jb\x9b\u202e :smile:"
    lines = [{"text": 3}, {"id": hostile, "text": hostile}, {"text": "the sea " * 99}]
    write("in.jsonl", lines + [{"text": "ships"}] * 70)
    perplexity = cli("score", "in.jsonl").results[1]["perplexity"]
    monkeypatch.setenv("COLUMNS", "140")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = on_screen(cli, monkeypatch)
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert "48;5;" in shown
    assert plain.replace("\n", "").isprintable()
    assert plain.count(r"[red]a\x1b[2Jb\x9b\u202e :smile:") == 1
    for part in (
        "must be a string",
        "392 more characters",
        "in bits",
        f"{perplexity:,.2f}",
        "61 more",
    ):
        assert part in plain

    monkeypatch.setenv("NO_COLOR", "1")
    shown = on_screen(cli, monkeypatch, "--by", "token", "--top-k", 2)
    assert ("48;5;" in shown, "in bits" in shown, "top_ids" in shown) == (False, False, True)


@pytest.mark.parametrize(
    ("data", "flags"),
    [('{"text": "a"}', []), ("id,text\n1,a", []), ("id;body\n1;a", ["--field", "body"])],
)
def test_a_pipe_may_hold_a_table_and_only_parquet_needs_arrow(cli, data, flags):
    script = "import atexit, sys; atexit.register(lambda: print('pyarrow' in sys.modules))\n"
    script += "from logitd._entrypoints.cli.main import main; main()"
    command = [sys.executable, "-c", script, "score", "-", *flags]
    done = subprocess.run(command, input=data, capture_output=True, text=True)
    row, imported = done.stdout.splitlines()
    assert ("a" in json.loads(row).values(), imported) == (True, "False")
