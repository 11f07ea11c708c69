"""No command destroys a file that it was not told to replace."""

import errno
import shutil
from pathlib import Path

import pytest

from logitd._entrypoints.cli import sampler
from logitd._protocol.errors import LoadError
from logitd._reports import perplexity as report
from tests.batch.support import scored, write

REPLAY = ["replay", "in", "--no-timings", "-o"]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("perplexity --html one.txt two.txt", "one.txt exists, and is not an earlier report"),
        ("perplexity --html link two.txt", "not an earlier report"),
        ("perplexity two.txt -o out --html out.resume", "the same file"),
        ("perplexity two.txt --content-filter one.txt --html one.txt --overwrite", "the input"),
        ("perplexity -o one.txt two.txt", "one.txt exists"),
        ("replay in -o one.txt --resume", "missing or damaged"),
        ("replay in -o my", "my.resume exists, and is not an earlier resume file"),
        ("replay in -o my --resume", "my.resume exists"),
        ("replay in --content-filter one.txt -o link --overwrite", "the input, one.txt"),
        ("replay in --model m -o m/config.json --overwrite", "the input, m/config.json"),
        ("sampler build -o a.c b.c", "a.c exists, and is not an earlier module"),
        ("sampler build -o b.c b.c --overwrite", "the input"),
    ],
)
def test_a_slip_changes_no_file(cli, tiny_model, command, cause):
    write("in", [scored("a b")])
    for name in "one.txt", "two.txt", "my.resume", "a.c", "b.c":
        Path(name).write_text("the sea, with no newline")
    Path("link").symlink_to("one.txt")
    shutil.copytree(tiny_model, "m")
    before = files()
    finished = cli(*command.split())
    assert finished.status == 2
    assert cause in finished.err
    assert files() == before


def test_an_earlier_report_is_replaced_whole_or_not_at_all(cli, monkeypatch):
    write("one.txt", ["the sea"])
    write("two.txt", ["the night"])
    Path("link").symlink_to("page")
    assert cli("perplexity", "one.txt", "--html", "page").status == 0
    Path("page").chmod(0o640)
    assert cli("perplexity", "two.txt", "--html", "link").status == 0
    assert "two.txt" in Path("page").read_text()
    assert (Path("page").stat().st_mode & 0o777, Path("link").is_symlink()) == (0o640, True)
    assert cli("perplexity", "two.txt", "--html", "one.txt", "--overwrite").status == 0
    assert Path("one.txt").read_text() == Path("page").read_text()

    def filling_the_disk(*_):
        yield "<!doctype html>" * 10_000
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(report, "page", filling_the_disk)
    before = files()
    assert "Cannot write to page: No space" in cli("perplexity", "two.txt", "--html", "page").err
    assert files() == before


def test_a_failed_build_leaves_the_earlier_module(cli, monkeypatch):
    def failing_late(source, output):
        output.write_bytes(b"\0as")
        raise LoadError("It did not compile.")

    monkeypatch.setattr(sampler, "_compile", failing_late)
    Path("a.wasm").write_bytes(b"\0asm\1\0\0\0")
    assert "did not compile" in cli("sampler", "build", write("a.c", [])).err
    assert Path("a.wasm").read_bytes() == b"\0asm\1\0\0\0"


def test_an_existing_output_is_replaced_only_on_request_and_once_the_model_loads(cli):
    write("in", [scored("a b")])
    Path("out").write_text("precious\n" * 1000)
    assert "--overwrite" in cli(*REPLAY, "out").err
    assert cli(*REPLAY, "out", "--overwrite", "--model", "./no/model").status == 2
    assert Path("out").read_text() == "precious\n" * 1000
    assert cli(*REPLAY, "out", "--overwrite").status == 0
    assert Path("out").read_text() == cli(*REPLAY, "-").out


def test_the_input_is_never_overwritten(cli):
    before = Path(write("in", [scored("a b")])).read_bytes()
    Path("soft").symlink_to("in")
    Path("hard").hardlink_to("in")
    for name in "in", "./in", "soft", "hard":
        assert "would overwrite the input" in cli(*REPLAY, name, "--overwrite").err
    shutil.copy("in", "out.resume")
    assert "would overwrite the input" in cli("replay", "out.resume", "-o", "out").err
    assert Path("in").read_bytes() == Path("out.resume").read_bytes() == before
