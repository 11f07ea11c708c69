# ruff: noqa: F811 - fixtures of other packages are imported

import ipaddress
import os
import shutil
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from logitd._batch.ray import runner as ray_runner
from logitd._batch.ray.runner import share_out
from logitd._batch.runner import LocalRunner
from logitd._interface.options import Options
from tests.batch.support import (
    cycling_lines,
    mixed_lines,
    results_in,
    scored,
    started,
    wait_for_size,
    write,
)
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.test_hub import files  # noqa: F401
from tests.lora.support import write_adapter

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


class Cluster:
    """Stands in for Ray on a node with two GPUs, whose workers start in another directory."""

    def __init__(self):
        self.gpus, self.workers = [], []

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 2, "GPU": 2, "memory": 1 << 30}}]

    def remote(self, num_gpus, **_):
        def start(kind, *arguments):
            os.chdir("/")
            self.gpus.append(num_gpus)
            self.workers.append(worker := kind(*arguments))
            return SimpleNamespace(describe=SimpleNamespace(remote=worker.describe))

        return lambda kind: SimpleNamespace(remote=lambda *arguments: start(kind, *arguments))

    def get(self, results):
        return results


@pytest.fixture
def on_a_cluster(tmp_path, monkeypatch):
    def start(opener=lambda _: SimpleNamespace(model=SimpleNamespace(name="m")), **options):
        monkeypatch.chdir(tmp_path)
        cluster = Cluster()
        monkeypatch.setattr(ray_runner, "connect", lambda *_: cluster)
        return cluster, ray_runner.RayRunner(Options(**options), "head", None, opener)

    return start


def test_only_a_model_that_can_use_gpus_reserves_them(
    on_a_cluster, tiny_model, tiny_gguf, tmp_path, files
):
    def reserved(model, **options):
        return sum(on_a_cluster(model=str(model), **options)[0].gpus)

    adapter = write_adapter(tmp_path / "lora", tiny_model)
    assert reserved(tiny_model) == reserved(tiny_model, device="auto") == 2
    assert reserved("/only/on/the/workers") == 2
    assert reserved(tiny_model, backend="cpu") == reserved("http://127.0.0.1:1") == 0
    assert reserved(tiny_gguf) == reserved(shutil.copy(tiny_gguf, tmp_path / "sha256-1")) == 0
    assert reserved(adapter) == reserved(tiny_model, adapter={"a": adapter}) == 0
    files["m-Q4_K_M.gguf"] = tiny_gguf.read_bytes()
    assert reserved("some/repo") == reserved("some/repo:Q4_K_M") == 0
    assert not list(tmp_path.glob("cache/**/*.gguf"))


def test_workers_find_every_relative_path(on_a_cluster, tiny_model, tmp_path):
    for name in "base", "words":
        shutil.copytree(tiny_model, tmp_path / name)
    write_adapter(tmp_path / "lora", tiny_model, base_model_name_or_path="./base")
    (tmp_path / "phrases").write_text("keeper")
    paths = {"model": "./lora", "tokenizer": "./words", "content_filter": Path("phrases")}
    options = paths | {"backend": "cpu", "threads": 1, "cache_memory": 8 << 20}
    cluster, runner = on_a_cluster(LocalRunner.open, **options)
    cluster.workers[0]._runner.close()
    os.chdir(tmp_path)
    with closing(LocalRunner.open(Options(**options))) as alone:
        assert runner.model == alone.model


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
