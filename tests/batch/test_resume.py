import json
import random
import resource
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import logitd._serving.catalog
from logitd import RequestError
from logitd._batch import journal
from logitd._batch.runner import IN_FLIGHT
from logitd._serving.local import LocalService
from tests.batch.support import (
    cycling_lines,
    mixed_lines,
    results_in,
    scored,
    started,
    wait_for_size,
    write,
)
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


@pytest.fixture
def submitted(monkeypatch):
    """The bodies that runs in this process give to the model."""
    bodies = []
    submit = LocalService.submit

    def noting(service, route, body, *more, **settings):
        bodies.append(body)
        return submit(service, route, body, *more, **settings)

    monkeypatch.setattr(LocalService, "submit", noting)
    return bodies


KILLED_AT_490 = """
import itertools, os, signal
from logitd._entrypoints.cli.main import main
from logitd._batch.runner import IN_FLIGHT
from logitd._serving.local import LocalService

def submit(*arguments, real=LocalService.submit, numbers=itertools.count()):
    if next(numbers) == 490:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments)

LocalService.submit = submit
main()
"""


def test_a_killed_run_keeps_the_results_that_came_before_their_turn(cli, submitted):
    write("in", cycling_lines(700))
    cli(*REPLAY, "whole")
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_490, *REPLAY, "out"])
    assert killed.returncode == -signal.SIGKILL
    written, early = results_in("out")
    assert len(written) < 7
    assert len(written | early) >= 490 - IN_FLIGHT
    submitted.clear()
    finished = cli(*REPLAY, "out", "--resume")
    assert Path("out").read_bytes() == Path("whole").read_bytes()
    assert len(submitted) == 700 - len(written | early)
    assert f"({len(written | early):,} kept from before)" in finished.err
    assert Path("out.resume").read_bytes() == Path("whole.resume").read_bytes()
    assert len(Path("out.resume").read_bytes().splitlines()) == 1


def interrupt_at(monkeypatch, submitted, count):
    """Ctrl-C, once that many more lines have started."""
    submit, last = LocalService.submit, len(submitted) + count

    def interrupted(*arguments, **settings):
        if len(submitted) == last:
            raise KeyboardInterrupt
        return submit(*arguments, **settings)

    monkeypatch.setattr(LocalService, "submit", interrupted)


def test_only_the_lines_in_flight_are_run_again_however_often_it_stops(cli, submitted):
    write("in", cycling_lines(280))
    cli(*REPLAY, "whole")
    submitted.clear()
    for count in 50, 1, 90, 60:
        with pytest.MonkeyPatch.context() as patch:
            interrupt_at(patch, submitted, count)
            assert cli(*REPLAY, "out", "--resume", "--max-queue-depth", 4).status == 130
    assert cli(*REPLAY, "out", "--resume").status == 0
    assert len(submitted) <= 280 + 4 * 4
    assert Path("out").read_bytes() == Path("whole").read_bytes()


def test_a_full_gpu_stops_the_run_and_fails_no_line(cli, monkeypatch):
    write("in", cycling_lines(70))
    cli(*REPLAY, "whole")
    with monkeypatch.context() as patch:
        full = RequestError("The GPU is out of memory.", code="out_of_memory", status=503)
        patch.setattr(LocalService, "submit", mock.Mock(side_effect=full))
        stopped = cli(*REPLAY, "out")
    assert stopped.status == 2
    assert "GPU is out of memory" in stopped.err
    assert cli(*REPLAY, "out", "--resume").status == 0
    assert Path("out").read_bytes() == Path("whole").read_bytes()


def test_a_damaged_early_result_is_computed_again(cli, submitted):
    write("in", cycling_lines(70))
    cli(*REPLAY, "whole")
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, submitted, 40)
        cli(*REPLAY, "out", "--max-queue-depth", 1)
    heading, *records = Path("out.resume").read_bytes().splitlines(keepends=True)
    records[0] = records[0].replace(b'"line":', b'"line":9')
    records[1] = records[1].replace(b'"choices"', b"\0\0")
    Path("out.resume").write_bytes(heading + b"".join(records)[:-5])
    submitted.clear()
    cli(*REPLAY, "out", "--resume")
    assert len(submitted) == 30 + 3
    assert Path("out").read_bytes() == Path("whole").read_bytes()


def test_the_resume_file_does_not_grow_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MOST_STALE_BYTES", 1000)
    opened = partial(journal.Journal, tmp_path / "out", journal.Keep.EARLY, overwrite=False)
    with closing(opened(resume=False)) as writer:
        writer.rewrite({"format": journal.FORMAT}, ())
        for place in range(200):
            writer.add(journal.Record(place, 1, b"%99d\n" % place))
            writer.drop(place - 3)
            assert writer.path.stat().st_size < 3000
    writer.output.touch()
    with closing(opened(resume=True)) as reader:
        assert list(reader.records()) == [(n, 1, b"%99d\n" % n) for n in (197, 198, 199)]


def test_a_run_goes_on_after_an_upgrade_and_each_line_keeps_its_fingerprint(cli, monkeypatch):
    write("in", [scored("a b"), scored("c d")])
    cli(*REPLAY, "out")
    first, second = map(json.loads, Path("out").read_text().splitlines())
    Path("out").write_bytes(Path("out").read_bytes()[:-5])
    monkeypatch.setattr(logitd._serving.catalog, "__version__", "99.0")
    finished = cli(*REPLAY, "out", "--resume")
    kept, new = map(json.loads, Path("out").read_text().splitlines())
    assert (finished.status, kept, new["choices"]) == (0, first, second["choices"])
    assert (
        f"was {kept['system_fingerprint']} and is now {new['system_fingerprint']}" in finished.err
    )


def test_an_output_cut_at_any_byte_resumes_to_the_same_bytes(cli):
    write("in", mixed_lines(12))
    cli(*REPLAY, "out")
    whole = Path("out").read_bytes()
    first = whole.index(b"\n")
    for size in [0, first, first + 1, len(whole), *random.Random(0).sample(range(len(whole)), 6)]:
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
        (lambda patch: patch.setenv("LOGITD_CONTENT_FILTER", write("f", ["a"])), "its options"),
        (lambda _: Path("out.resume").unlink(), "missing or damaged"),
        (lambda _: Path("out.resume").write_text("[]"), "missing or damaged"),
        (lambda _: write("out.resume", [{"format": "logitd-resume", "version": 3}]), "newer"),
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
