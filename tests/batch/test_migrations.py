"""Half-done runs of release 0.2 go on under their prefix token, and mix no two rules."""

import json
import shutil
from pathlib import Path

import pytest

from logitd._batch.journal import Journal
from tests.batch.earlier_runs import COMMANDS, FINISHED, write_models
from tests.batch.support import write
from tests.tables.support import read_output, same

STORED = Path(__file__).parent / "formats" / "0.2"
BOS = ["--prefix-token", "<|im_start|>"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def run(cli, models):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    for model in models.iterdir():
        Path(model.name).symlink_to(model)
    return lambda name, *flags, output=None: cli(*COMMANDS[name], "-o", output or name, *flags)


def lines(name):
    """Less the warning that 0.2 gave of its prefix token."""
    return [json.loads(line) | {"warnings": None} for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "flags", "kept", "again"),
    [
        ("chatty.jsonl", BOS, ["4"], 0),
        ("llama.jsonl", [], ["2"], 2),
        ("words.csv", BOS, ["256"], 1),
        ("windows.jsonl", [], ["256"], 1),
        ("prompt.jsonl", [], ["16"], 1),
        ("question.csv", [], [], 2),
        ("kl-chatty.jsonl", BOS, ["5", "3"], 0),
        ("kl-llama.jsonl", [], ["3", "2"], 3),
        ("typed.jsonl", [], ["256"], 0),
        ("padded.tsv", [], [], 1),
    ],
)
def test_a_resumed_run_equals_a_new_one_under_its_prefix_token(run, name, flags, kept, again):
    fresh = run(name, *flags, output=f"fresh-{name}")
    resumed = run(name, "--resume")
    assert resumed.status == fresh.status
    assert [part.rpartition("(")[2] for part in resumed.err.split(" kept from")[:-1]] == kept
    assert (f"computed again: {again}." in resumed.err) == bool(again)
    assert ("and keeps it" in resumed.err) == ("chatty" in COMMANDS[name])
    if name.endswith("sv"):
        assert Path(name).read_text() == Path(f"fresh-{name}").read_text()
    else:
        assert lines(name) == lines(f"fresh-{name}")
    assert "computed again" not in run(name, "--resume").err


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_stays_as_it_is_until_rows_are_appended(run, cli, name):
    command, before = [*FINISHED[name], "--model", "llama", "-o"], Path(name).read_bytes()
    stored = json.loads(Path(f"{name}.resume").read_text().splitlines()[-1])["finished"]["figures"]
    resumed = cli(*command, name, "--resume")
    assert (resumed.status, resumed.results) == (0, [stored] if stored else [])
    assert ("tokens a second" in resumed.err, Path(name).read_bytes()) == (False, before)
    Path("few.csv").write_text(Path("few.csv").read_text() + "a ship,a\n")
    resumed, fresh = cli(*command, name, "--resume"), cli(*command, f"fresh-{name}")
    assert "kept from before" not in resumed.err
    assert (resumed.out, Path(name).read_text()) == (fresh.out, Path(f"fresh-{name}").read_text())


def test_a_table_that_was_scored_whole_resumes_with_that_flag_into_its_format(run, cli):
    line = json.loads(Path("whole.csv").read_text())
    command = ["perplexity", "few.csv", "--model", "llama", "-o", "whole.csv", "--resume"]
    assert "or is read otherwise" in cli(*command).err
    assert "(1 kept from before)" in cli(*command, "--whole").err
    (row,) = read_output("whole.csv")
    assert all(same(row[name], value) for name, value in line.items())


def test_a_replay_keeps_its_sound_lines_and_its_prefix_token(run, cli):
    before = Path("replay.jsonl").read_text().splitlines()
    resumed = run("replay.jsonl", "--resume")
    assert "9 lines (4 kept from before), 0 failed" in resumed.err
    assert "computed again: 3." in resumed.err
    after = Path("replay.jsonl").read_text().splitlines()
    assert [a == b for a, b in zip(after, before, strict=False)] == [True, True, False, True, False]

    given = list(map(json.loads, Path("requests.jsonl").read_text().splitlines()))
    for line in given:
        (body,) = line.values()
        body |= {"prefix_token": 1} if body.get("add_bos") or body.get("prompt") == "" else {}
    given[1]["completion"]["seed"] = json.loads(before[1])["seed"]
    cli("replay", write("pinned", given), "--no-timings", "--model", "chatty", "-o", "fresh")
    assert cli("diff", "replay.jsonl", "fresh").status == 0


def test_the_prefix_token_outlasts_a_second_interruption(run):
    run("chatty.jsonl", "--resume")
    whole = Path("chatty.jsonl").read_text()
    Path("chatty.jsonl").write_text(whole.splitlines(keepends=True)[0])
    assert run("chatty.jsonl", "--resume").status == 0
    assert {line["prefix_token"] for line in lines("chatty.jsonl")} == {"<|im_start|>"}
    run("chatty.jsonl", "--overwrite")
    assert {line["prefix_token"] for line in lines("chatty.jsonl")} == {"<|endoftext|>"}


def test_a_kill_in_the_middle_of_a_migration_loses_no_sound_line(run, monkeypatch):
    unseeded, save = Path("replay.jsonl").read_text().splitlines()[1], Journal.rewrite
    saves = []

    def dying(*arguments):
        if saves:
            raise KeyboardInterrupt
        saves.append(save(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "rewrite", dying)
        assert run("replay.jsonl", "--resume").status != 0
    assert "(4 kept from before)" in run("replay.jsonl", "--resume").err
    assert Path("replay.jsonl").read_text().splitlines()[1] == unseeded


@pytest.mark.parametrize("name", COMMANDS)
def test_another_arithmetic_is_refused_and_changes_nothing(run, name):
    stored = {path: path.read_bytes() for path in Path().glob(f"{name}*")}
    for flags in ["--dtype", "bfloat16"], ["--backend", "torch"]:
        refused = run(name, "--resume", *flags)
        assert (refused.status, "arithmetic" in refused.err) == (2, True)
    assert {path: path.read_bytes() for path in Path().glob(f"{name}*")} == stored
    assert run(name, "--resume", "--dtype", "float32").status != 2


def test_in_this_release_too_the_arithmetic_counts_and_not_the_flags(cli):
    command = ["perplexity", write("in.jsonl", [{"text": "the sea"}]), "-o", "out"]
    cli(*command)
    assert "1 kept" in cli(*command, "--resume", "--dtype", "float32", "--backend", "cpu").err
    assert "arithmetic" in cli(*command, "--resume", "--dtype", "bfloat16").err
    assert "arithmetic" in cli(*command, "--resume", "--backend", "torch").err


def test_a_run_of_an_earlier_release_does_not_resume_with_a_newer_flag(run):
    write("shots.jsonl", [{"text": "a", "label": "sea"}])
    refused = run("prompt.jsonl", "--resume", "--examples", "shots.jsonl")
    assert (refused.status, "it was begun without examples" in refused.err) == (2, True)


@pytest.mark.parametrize(("name", "flags"), [("windows.jsonl", []), ("kl-chatty.jsonl", BOS)])
def test_results_for_cells_that_are_now_chats_are_computed_again(run, monkeypatch, name, flags):
    """The stored inputs have no chats, so here every text is read as one."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    monkeypatch.setattr("logitd._batch.rows.entries.read_cell", lambda cell, column: chat)
    run(name, *flags, output="fresh.jsonl")
    resumed = run(name, "--resume")
    assert "kept from before" not in resumed.err
    assert [r.get("tokens") for r in lines(name)] == [r.get("tokens") for r in lines("fresh.jsonl")]
