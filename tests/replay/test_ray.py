import ipaddress
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from logitd._integrations import ray_runner
from logitd._integrations.ray_runner import share_out
from tests.replay.support import (
    cycling_lines,
    mixed_lines,
    results_in,
    scored,
    started,
    wait_for_size,
    write,
)

RAY = ["--ray", "local", "--workers", "2"]


def lines(prompts):
    return [SimpleNamespace(prompt=prompt, size=len(prompt)) for prompt in prompts]


def family(process):
    """The command line and the sockets of a process that the test started, and its descendants."""
    root = psutil.Process(process.pid)
    for member in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            yield member, " ".join(member.cmdline()), member.net_connections()


def is_loopback(endpoint):
    address = ipaddress.ip_address(endpoint.ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_lines_that_share_a_prefix_go_to_one_worker():
    shots = b"shots " * 50
    window = lines(
        [shots + b"%d" % question * 80 + b"%d" % n for n in range(4) for question in range(6)]
    )
    shares = share_out(window, [0, 0, 0])
    assert sorted(index for share in shares for index in share) == list(range(24))
    assert [len({index % 6 for index in share}) for share in shares] == [2, 2, 2]


def test_identical_prompts_still_use_every_worker():
    assert list(map(len, share_out(lines([b"same" * 50] * 10), [0, 0]))) == [5, 5]


def test_large_replies_go_in_small_parcels():
    works = [SimpleNamespace(size=1, memory=memory) for memory in [1, 1, 40 << 20, 40 << 20, 1]]
    assert list(map(list, ray_runner._parcels(enumerate(works)))) == [[0, 1, 2], [3], [4]]


def test_without_ray_the_message_has_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    finished = cli("replay", write("in", [scored("a")]), *RAY)
    assert finished.status == 2
    assert 'pip install ".[ray]"' in finished.err


def test_a_resumed_run_that_loses_a_worker_gives_the_same_bytes(cli):
    replay = ["replay", write("in", mixed_lines(2000)), "--no-timings", "-o", "out"]
    cli(*replay)
    alone = Path("out").read_bytes()
    cut = len(alone) // 50
    Path("out").write_bytes(alone[:cut])
    with started(*replay, "--resume", *RAY) as process:
        wait_for_size("out", cut + 1, process)
        members = list(family(process))
        workers = [member for member, command, _ in members if command.startswith("ray::_Worker")]
        workers[0].kill()
        assert Path("out").stat().st_size < len(alone), "the worker was killed too late"
        message = process.communicate()[1]
    assert process.returncode == 1, message
    assert Path("out").read_bytes() == alone
    assert len(workers) == 2

    sockets = [socket for _, _, own in members for socket in own]
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    assert all(
        is_loopback(end) for socket in sockets for end in (socket.laddr, socket.raddr) if end
    )
    assert not any("dashboard.py" in command for _, command, _ in members)


@pytest.mark.slow
def test_a_killed_run_keeps_the_parcels_that_were_done(cli):
    replay = ["replay", write("in", cycling_lines(4000)), "--no-timings", "-o"]
    cli(*replay, "alone")
    with started(*replay, "out", *RAY) as process:
        wait_for_size("out.resume", Path("alone").stat().st_size / 2, process)
        members = [member for member, _, _ in family(process)]
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    written, early = results_in("out")
    assert len(written) < 10 < 1500 < len(early)
    with started(*replay, "out", "--resume", *RAY) as process:
        assert f"({len(written | early):,} kept from before)" in process.communicate()[1]
    assert Path("out").read_bytes() == Path("alone").read_bytes()


@pytest.mark.slow
def test_perplexity_gives_the_same_bytes(cli):
    write("in.jsonl", [*({"text": "the sea " * n} for n in range(40)), "null"])
    cli("perplexity", "in.jsonl", "-o", "alone", "--window", 32)
    with started("perplexity", "in.jsonl", "-o", "out", "--window", 32, *RAY) as process:
        message = process.communicate()[1]
    assert process.returncode == 1, message
    assert Path("out").read_bytes() == Path("alone").read_bytes()
