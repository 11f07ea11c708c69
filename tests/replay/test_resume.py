import random
import resource
import shutil
import signal
from pathlib import Path

import pytest

from tests.replay.support import mixed_lines, scored, started, wait_for_size, write
from tests.support.tiny import write_llama

REPLAY = ["replay", "in", "--no-timings", "-o"]


@pytest.fixture
def unbroken(cli):
    write("in", mixed_lines(300))
    assert cli(*REPLAY, "whole").status == 1
    return Path("whole").read_bytes()


def test_a_run_killed_at_random_moments_resumes_to_the_same_bytes(cli, unbroken):
    interrupted = 0
    for size in random.Random(0).sample(range(len(unbroken) * 3 // 5), 10):
        Path("out").unlink(missing_ok=True)
        with started(*REPLAY, "out") as process:
            wait_for_size("out", size, process)
        interrupted += Path("out").stat().st_size < len(unbroken)
        assert cli(*REPLAY, "out", "--resume").status == 1
        assert Path("out").read_bytes() == unbroken
    assert interrupted >= 3


def test_an_output_cut_at_any_byte_resumes_to_the_same_bytes(cli):
    write("in", mixed_lines(12))
    cli(*REPLAY, "out")
    whole = Path("out").read_bytes()
    first = whole.index(b"\n")
    for size in [0, first, first + 1, len(whole), *random.Random(0).sample(range(len(whole)), 20)]:
        Path("out").write_bytes(whole[:size])
        finished = cli(*REPLAY, "out", "--resume")
        assert Path("out").read_bytes() == whole
        assert finished.status == 1, "failures among the kept lines count"
        kept = whole[:size].count(b"\n")
        assert (f"({kept} kept from before)" in finished.err) == (kept > 0)


def test_ctrl_c_keeps_whole_lines(cli):
    endless = {"prompt": "a", "n": 2000, "max_tokens": 500, "ignore_eos": True}
    write("in", [scored("a b"), {"completion": endless}])
    with started(*REPLAY, "out") as process:
        wait_for_size("out", 1, process)
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1]
    assert process.returncode == 130
    assert "--resume" in message
    assert "Traceback" not in message
    assert Path("out").read_text() == cli(*REPLAY[:1], write("one", [scored("a b")]), REPLAY[2]).out


def test_a_full_disk_keeps_what_was_written(cli, unbroken):
    room = len(unbroken) // 2

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    with started(*REPLAY, "out", preexec_fn=limit_file_size) as process:
        message = process.communicate()[1]
    assert process.returncode == 2
    assert "Cannot write to out" in message
    assert Path("out").read_bytes() == unbroken[: unbroken.rindex(b"\n", 0, room) + 1]
    cli(*REPLAY, "out", "--resume")
    assert Path("out").read_bytes() == unbroken


def test_two_runs_cannot_write_one_file(cli):
    endless = {"prompt": "a", "n": 2000, "max_tokens": 500, "ignore_eos": True}
    write("in", [scored("a b"), {"completion": endless}])
    with started(*REPLAY, "out") as process:
        wait_for_size("out", 1, process)
        assert "Another run is writing" in cli(*REPLAY, "out", "--overwrite").err
    assert Path("out").stat().st_size > 0


def drop_first_result():
    Path("out").write_bytes(Path("out").read_bytes().partition(b"\n")[2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: write("in", [scored("a b"), scored("c e")]), "the input has changed"),
        (lambda patch: patch.setenv("LOGITD_MODEL", str(write_llama("m", seed=1))), "fingerprint"),
        (lambda _: Path("out.resume").unlink(), "missing or damaged"),
        (lambda _: Path("out.resume").write_text("[]"), "missing or damaged"),
        (lambda _: write("out.resume", [{"format": "logitd-resume", "version": 2}]), "newer"),
        (lambda _: drop_first_result(), "line 1 of out"),
    ],
)
def test_resume_refuses_and_changes_nothing(cli, monkeypatch, change, cause):
    write("in", [scored("a b"), scored("c d")])
    cli(*REPLAY, "out")
    change(monkeypatch)
    before = Path("out").read_bytes()
    finished = cli(*REPLAY, "out", "--resume")
    assert finished.status == 2
    assert cause in finished.err
    assert Path("out").read_bytes() == before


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
