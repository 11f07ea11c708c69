"""`logitd compare`."""

import errno
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import logitd
from logitd._reports.comparison import short_names
from tests.batch.support import interrupted_after, on_a_terminal, started, write
from tests.compare.support import SMALL
from tests.support.tiny import CORPUS, write_llama
from tests.tables.support import read_output, same, write_csv

TEXTS = [CORPUS[:400], "", CORPUS[400:]]


@pytest.fixture
def compare(cli, far):
    write("in.jsonl", [{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    return lambda *flags: cli("compare", "in.jsonl", "--against", far, "--window", 64, *flags)


def test_every_output_has_the_figures_of_python(compare, tiny_model, far):
    finished = compare("--against", tiny_model, "--json", "-o", "out.jsonl")
    expected = logitd.compare(tiny_model, [far, tiny_model], TEXTS, window=64, **SMALL)
    assert (finished.status, finished.results) == (0, [expected.model_dump()])

    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(row["model"], row["id"]) for row in rows] == [
        (str(model), n) for model in (far, tiny_model) for n in range(3)
    ]
    alone = logitd.compare(tiny_model, far, TEXTS[2], window=64, **SMALL).candidates[0]
    assert rows[2].items() >= alone.model_dump(exclude={"bytes"}).items()
    assert compare("-o", "-").results == rows[:3]

    heading, reference, candidate, _ = compare().out.splitlines()
    found = expected.candidates[0]
    assert heading.split()[:3] == ["size", "mean", "KL"]
    assert f" {expected.reference_perplexity:.3f} " in reference
    cells = candidate.split()
    assert float(cells[2]) == pytest.approx(found.kl.mean, rel=0.01)
    assert cells[-3:] == [f"{found.perplexity_ratio:.4f}", f"{found.top_agreement:.1%}", str(far)]


def test_a_bad_line_fails_alone(cli, far):
    write("in.jsonl", [{"text": "the sea"}, {"text": 7}, {"text": "a ship"}])
    finished = cli("compare", "in.jsonl", "--against", far, "--against", far, "-o", "-")
    assert finished.status == 1
    assert [row.get("status") for row in finished.results] == [None, 400, None] * 2
    assert {row["model"] for row in finished.results} == {str(far)}
    assert f"in.jsonl:2 with {far} failed: text must be a string" in finished.err


def test_a_table_gives_what_its_lines_do(compare, cli, far):
    write_csv("in.csv", [["ID", "Text"], *enumerate(TEXTS)], delimiter=";")
    assert cli("compare", "in.csv", "--against", far, "--window", 64).out == compare().out


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl.gz"])
def test_the_output_has_the_format_of_its_name(compare, suffix):
    compare("-o", f"out.{suffix}")
    for row, line in zip(read_output(f"out.{suffix}"), compare("-o", "-").results, strict=True):
        if suffix != "jsonl.gz":
            line |= {f"kl.{name}": value for name, value in line.pop("kl").items()}
        assert all(same(row[name], value) for name, value in line.items())


@pytest.mark.parametrize("done", [4, 7, None])
def test_documents_that_are_appended_are_the_only_ones_to_run(compare, near, done):
    flags = ["--against", near, "--json", "-o"]
    with interrupted_after(done):
        compare(*flags, "out")
    write("in.jsonl", [{"id": n, "text": text} for n, text in enumerate([*TEXTS, "a ship"])])
    resumed, whole = compare(*flags, "out", "--resume"), compare(*flags, "whole")
    assert sum(map(int, re.findall(r"(\d+) kept", resumed.err))) == (done or 9)
    assert (resumed.out, Path("out").read_text()) == (whole.out, Path("whole").read_text())


@pytest.mark.parametrize("done", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 8))])
def test_a_stopped_run_resumes_to_the_same_figures_and_files(compare, near, done):
    flags = ["--against", near, "--json"]
    whole = compare(*flags, "-o", "whole", "--html", "whole.html")
    flags += ["-o", "out", "--html", "out.html"]
    with interrupted_after(done):
        assert "go on with --resume" in compare(*flags).err
    assert "stride was 64 and is now 8" in compare(*flags, "--resume", "--stride", 8).err
    resumed = compare(*flags, "--resume")
    assert sum(map(int, re.findall(r"(\d+) kept", resumed.err))) == done
    assert resumed.out == whole.out == compare(*flags, "--resume").out
    for name in "", ".html":
        assert Path(f"out{name}").read_bytes() == Path(f"whole{name}").read_bytes()
    assert not Path("out.states").exists()


def test_a_run_does_not_resume_with_other_weights_or_damaged_states(cli, far, near):
    command = [
        "compare",
        write("in.jsonl", [{"text": "a ship"}] * 2),
        "--against",
        "m",
        "-o",
        "out",
    ]
    Path("m").symlink_to(far)
    with interrupted_after(3):
        cli(*command)
    Path("m").unlink()
    Path("m").symlink_to(near)
    assert "the model or its options have changed" in cli(*command, "--resume").err
    Path("out.states").write_bytes(Path("out.states").read_bytes()[:-4])
    assert "out.states is missing or damaged" in cli(*command, "--resume").err


@pytest.mark.slow
def test_ray_gives_the_same_bytes(cli, far):
    write("in.jsonl", [*({"text": CORPUS[n : 9 * n]} for n in range(20)), "null"])
    command = ["compare", "in.jsonl", "--against", far, "--window", 32, "--json", "-o"]
    alone = cli(*command, "alone")
    with interrupted_after(5):
        cli(*command, "out")
    with started(*command, "out", "--resume", "--ray", "local", stdout=subprocess.PIPE) as process:
        figures, message = process.communicate()
    assert (process.returncode, figures) == (1, alone.out), message
    assert Path("out").read_bytes() == Path("alone").read_bytes()


def swap_two_tokens(folder):
    settings = json.loads((folder / "tokenizer.json").read_text())
    ids = settings["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


def test_other_vocabularies_are_refused_before_any_model_loads(compare):
    for other, cause in (
        (write_llama("smaller", vocab_size=300), "420 tokens and 300"),
        (swap_two_tokens(write_llama("swapped")), "is 'a' and 'b'"),
    ):
        finished = compare("--against", other)
        assert (finished.status, finished.out) == (2, "")
        assert cause in finished.err
        assert "bits_per_byte" in finished.err
        assert "Backend" not in finished.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--resume"], "--resume needs the file"),
        (["--workers", 2], "--workers needs --ray"),
        (["-o", "out.xlsx"], "which format"),
        (["-o", "kept"], "kept.states exists"),
        (["--against", "./missing"], "does not exist"),
        (["--against", "http://"], "is a server"),
        (["--prefix-token", "two tokens"], "--prefix-token"),
        (["--stride", 65], "would skip tokens"),
        (["--json", "-o", "-"], "Pass one"),
        (["-o", "in.jsonl", "--overwrite"], "overwrite the input"),
        (["--against", "m", "--html", "m/config.json", "--overwrite"], "overwrite the input"),
        (["-o", "notes"], "or --overwrite"),
        (["--html", "notes"], "not an earlier report"),
        (["-o", "x", "--html", "x"], "the same file"),
        (["-o", "no/folder"], "no folder"),
    ],
)
def test_refusals_name_their_cause_and_change_nothing(compare, flags, cause):
    Path("m").mkdir()
    for name in "notes", "m/config.json", "kept.states":
        Path(name).write_text("mine")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    finished = compare(*flags)
    assert (finished.status, finished.out) == (2, "")
    assert cause in finished.err
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_a_candidate_that_cannot_run_keeps_the_results_before_it(compare):
    short = write_llama("short", max_position_embeddings=32)
    finished = compare("--against", short, "--json", "-o", "out")
    assert finished.status == 2
    assert "the context of short holds 32" in finished.err
    assert len(finished.results[0]["candidates"]) == 1
    assert Path("out").read_text().count("\n") == len(TEXTS)


def test_a_full_disk_stops_the_run(compare, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    finished = compare()
    assert finished.status == 2
    assert "No space left on device. Set TMPDIR" in finished.err


@pytest.mark.slow
def test_a_terminal_shows_progress(compare, far):
    assert "3/3" in on_a_terminal("compare", "in.jsonl", "--against", str(far))


def test_plots_label_models_by_what_tells_them_apart():
    assert short_names(["a/m-Q4_K_M.gguf", "a/m-Q3_K_M.gguf"]) == ["Q4_K_M", "Q3_K_M"]
    assert short_names(["org/m", "org/m-Instruct/"]) == ["m", "m-Instruct"]
    assert short_names(["a/one"]) == ["one"]
