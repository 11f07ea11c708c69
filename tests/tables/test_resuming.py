"""A run that was stopped, in any way and at any point, goes on to the same rows."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from logitd._batch.destination import Destination
from logitd._batch.rows.measures import ScoreMeasure
from logitd._batch.runner import LocalRunner
from logitd._tables.saving import PendingFile
from tests.batch.support import WORDS, interrupted_after, started, wait_for_size, write
from tests.support.tiny import write_llama
from tests.tables.support import FORMATS, read_output, write_csv

SCORE = ["score", "in.csv", "--by", "word", "-o"]


def write_rows(count):
    rows = ([n, f"{WORDS[n % 10]} {n}", *["ragged"] * (n == 1)] for n in range(count))
    write_csv("in.csv", [["id", "text"], *rows])


@pytest.fixture
def score(cli, monkeypatch):
    """On ten chunks."""
    monkeypatch.setattr(ScoreMeasure, "chunk_rows", 4)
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
    lines = Path(f"{out}.resume").read_bytes().splitlines(keepends=True)
    Path(f"{out}.resume").write_bytes(b"".join(lines[:-4] + lines[-3:])[:-9])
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
    write_rows(39)
    assert "the input has changed" in refusal()


def test_an_earlier_table_stays_until_its_successor_is_whole(score, monkeypatch):
    Path("out.csv").write_text("earlier")
    with interrupted_after(3):
        score("out.csv", "--overwrite")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in score("out.csv", "--resume").err
    assert Path("out.csv").read_text() == "earlier"
    assert "(40 kept from before)" in score("out.csv", "--resume").err
    assert len(read_output("out.csv")) == 79
    assert sorted(map(str, everything())) == ["in.csv", "out.csv", "out.csv.resume"]


def test_a_stop_just_after_the_table_appears_loses_nothing(score, monkeypatch):
    publish = PendingFile.publish

    def publish_and_stop(draft):
        publish(draft)
        if draft.path.name == "out.csv":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PendingFile, "publish", publish_and_stop)
        assert score("out.csv").status == 130
    assert "(40 kept from before)" in score("out.csv", "--resume").err


KILLED_AT_A_SYNC = """
import itertools, os, signal, sys
from logitd._entrypoints.cli.main import main

def fsync(descriptor, numbers=itertools.count(1), last=int(sys.argv.pop())):
    if next(numbers) == last:
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
main()
"""


@pytest.mark.parametrize("sync", ["2", "3"], ids=["of the output", "of the resume file"])
def test_a_kill_during_the_last_write_leaves_no_file_behind_after_resuming(score, sync):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_SYNC, *SCORE, "out.csv", sync])
    assert killed.returncode == -signal.SIGKILL
    assert list(Path().glob(".logitd-*"))
    assert "(40 kept from before)" in score("out.csv", "--resume").err
    assert sorted(map(str, everything())) == ["in.csv", "out.csv", "out.csv.resume"]
    assert len(read_output("out.csv")) == 79


@pytest.mark.parametrize("command", ["score", "perplexity", "replay"])
def test_a_second_run_is_refused_while_the_first_loads_its_model(cli, monkeypatch, command):
    write("in.jsonl", [{"text": "the sea"}])
    opened, second = LocalRunner.__init__, []

    def loading(*arguments):
        monkeypatch.setattr(LocalRunner, "__init__", opened)
        second.append(cli(command, "in.jsonl", "-o", "out.jsonl"))
        opened(*arguments)

    monkeypatch.setattr(LocalRunner, "__init__", loading)
    assert cli(command, "in.jsonl", "-o", "out.jsonl").status != 2
    assert (second[0].status, "Another run is writing" in second[0].err) == (2, True)


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_file_size_limit_is_named_with_its_file(cli, out):
    write_csv("in.csv", [["note", "text"], *([os.urandom(4000).hex(), "a b"] for _ in range(20))])

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with started(*SCORE, out, preexec_fn=limit) as process:
        message = process.communicate()[1]
    assert message.splitlines()[-1] == f"logitd: Cannot write to {out}: File too large."
    assert "(20 kept from before)" in cli(*SCORE, out, "--resume").err
    assert len(read_output(out)) == 40


COMMANDS = {
    "score": ["score", "in.csv", "--by", "word"],
    "perplexity": ["perplexity", "in.csv", "--json"],
    "classify": [
        *["classify", "in.csv", "--labels", "0,2", "--prompt", "{text}:", "--gold", "id", "--json"]
    ],
}


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("name", "suffix"),
    [*(("score", suffix) for suffix in FORMATS), ("perplexity", "jsonl"), ("classify", "csv")],
)
def test_only_rows_that_were_appended_are_computed(cli, monkeypatch, name, suffix, finished):
    write_rows(41)
    with monkeypatch.context() as patch:
        if not finished:
            patch.setattr(Destination, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        cli(*COMMANDS[name], "-o", f"out.{suffix}")
    for before, count in (41, 51), (51, 52):
        write_rows(count)
        resumed = cli(*COMMANDS[name], "-o", f"out.{suffix}", "--resume")
        whole = cli(*COMMANDS[name], "-o", f"whole.{suffix}", "--overwrite")
        assert f"({before} kept from before), 1 failed" in resumed.err
        assert (resumed.status, resumed.out) == (1, whole.out)
        assert read_output(f"out.{suffix}") == read_output(f"whole.{suffix}")


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_a_run_over_appended_rows_resumes_too(score, out):
    score(out)
    write_rows(60)
    with interrupted_after(2):
        score(out, "--resume")
    assert "60 rows (48 kept from before), 1 failed" in score(out, "--resume").err
    score(f"whole-{out}")
    assert read_output(out) == read_output(f"whole-{out}")


@pytest.mark.parametrize(
    ("out", "more", "cause"),
    [("o.csv", {"new": 1}, "other columns"), ("o.parquet", {"n": "x"}, "change the type")],
)
def test_appended_rows_that_do_not_fit_a_whole_table_leave_it_as_it_was(cli, out, more, cause):
    lines = [{"text": "a", "n": 1}]
    cli("score", write("in.jsonl", lines), "-o", out)
    before = Path(out).read_bytes()
    refused = cli("score", write("in.jsonl", [*lines, {"text": "b"} | more]), "-o", out, "--resume")
    assert (refused.status, cause in refused.err, Path(out).read_bytes()) == (2, True, before)
    assert "(1 kept" in cli("score", write("in.jsonl", lines), "-o", out, "--resume").err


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
