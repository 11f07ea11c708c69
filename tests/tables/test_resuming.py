"""A run that was stopped, in any way and at any point, goes on to the same rows."""

import fcntl
import shutil
from pathlib import Path

import pytest

from logitd._batch import journal
from logitd._batch.rows.scores import Scores
from tests.batch.support import WORDS, interrupted_after, started, wait_for_size
from tests.support.tiny import write_llama
from tests.tables.support import FORMATS, read_output, write_csv

SCORE = ["score", "in.csv", "--by", "word", "-o"]


def write_rows(count):
    rows = ([n, f"{WORDS[n % 10]} {n}", *["ragged"] * (n == 1)] for n in range(count))
    write_csv("in.csv", [["id", "text"], *rows])


@pytest.fixture
def score(cli, monkeypatch):
    """On ten chunks."""
    monkeypatch.setattr(Scores, "chunk_rows", 4)
    write_rows(40)
    return lambda *flags: cli(*SCORE, *flags)


def everything():
    return {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_resumes_to_the_same_rows(score, suffix):
    out = f"out.{suffix}"
    score(f"whole.{suffix}")
    with interrupted_after(5):
        assert "go on with --resume" in score(out).err
    assert Path(out).exists() == (suffix == "jsonl")
    assert "--resume to go on" in score(out).err

    # As a kill might leave them: with a record torn, a record early, and the output behind.
    heading, model, first, _, *rest = Path(f"{out}.resume").read_bytes().splitlines(keepends=True)
    Path(f"{out}.resume").write_bytes(b"".join([heading, model, first, *rest])[:-9])
    if suffix == "jsonl":
        Path(out).write_bytes(Path(out).read_bytes()[:500])
    resumed = score(out, "--resume")
    assert (resumed.status, "40 rows (12 kept from before), 1 failed" in resumed.err) == (1, True)
    assert read_output(out) == read_output(f"whole.{suffix}")

    before = everything()
    again = score(out, "--resume")
    assert (again.status, "(40 kept from before)" in again.err, everything()) == (1, True, before)
    assert len(before[Path(f"{out}.resume")]) < 1000


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_resuming_with_anything_else_changes_nothing(score, cli, out):
    with interrupted_after(3):
        score(out)
    other = write_llama("other", seed=1)

    def refusal(*flags):
        before = everything()
        finished = score(out, "--resume", *flags)
        assert (finished.status, everything()) == (2, before)
        return finished.err

    assert 'by was "word" and is now "token"' in refusal("--by", "token")
    assert "the model or its options have changed" in refusal("--model", other)
    with open(f"{out}.resume") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run is writing" in refusal()
    Path(out).write_text("my own notes")
    assert "not as this run would have left it" in refusal()
    assert "made by logitd score" in cli("perplexity", "in.csv", "-o", out, "--resume").err
    write_rows(41)
    assert "the input has changed" in refusal()


def test_an_earlier_table_stays_until_its_successor_is_whole(score, monkeypatch):
    Path("out.csv").write_text("earlier")
    with interrupted_after(3):
        score("out.csv", "--overwrite")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copymode", full)
        assert "No space left" in score("out.csv", "--resume").err
    assert Path("out.csv").read_text() == "earlier"
    assert "(40 kept from before)" in score("out.csv", "--resume").err
    assert len(read_output("out.csv")) == 79
    assert sorted(map(str, everything())) == ["in.csv", "out.csv", "out.csv.resume"]


def test_a_stop_just_after_the_table_appears_loses_nothing(score, monkeypatch):
    save = journal.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(journal, "save", save_and_stop)
        score("out.csv")
    assert "(40 kept from before)" in score("out.csv", "--resume").err


def test_a_finished_output_that_was_cut_or_deleted_is_made_again(score):
    score("out.jsonl")
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole[:999])
    score("out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes() == whole
    Path("out.jsonl").unlink()
    score("out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("suffix", "flags"), [("jsonl", []), ("csv", []), ("parquet", ["--ray", "local"])]
)
def test_a_killed_run_resumes_to_the_same_rows(cli, suffix, flags):
    write_rows(6000)
    out = f"out.{suffix}"
    cli(*SCORE, f"whole.{suffix}")
    with started(*SCORE, out) as process:
        wait_for_size(f"{out}.resume", 200_000, process)
    with started(*SCORE, out, "--resume", *flags) as process:
        message = process.communicate()[1]
    assert "kept from before" in message
    assert "6,000 kept" not in message
    assert read_output(out) == read_output(f"whole.{suffix}")
