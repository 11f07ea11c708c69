"""`logitd check`."""

import json
import subprocess
import sys

import pytest

from logitd._backends.cuda import device
from logitd._check import run
from logitd._check.families import CONFIGS, SIZES
from logitd._check.pinned import PINNED
from tests.cuda.test_conformance import LACKING


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(run, "TIMED", run.TIMED | SIZES | {"num_hidden_layers": 1})
    for name, value in {"_PROMPT_TOKENS": 8, "_MOST_PROMPTS": 2, "_DRAWN_TOKENS": 2}.items():
        monkeypatch.setattr(run, name, value)


def only(monkeypatch, *families):
    monkeypatch.setattr(run, "CONFIGS", {name: CONFIGS[name] for name in ("llama", *families)})


def test_on_cpu_every_family_agrees_with_no_download(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    finished = cli("check", "--backend", "cpu", "--json")
    report = json.loads(finished.out)
    assert (finished.status, report["passed"], report["not_run"]) == (0, True, {})
    assert (
        len(report["results"]) == 3 * len(CONFIGS) == len({h for p in PINNED.values() for h in p})
    )
    assert all(each["prefill"] > 0 < each["decoding"] for each in report["speeds"])


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_on_cuda_it_names_the_families_that_it_does_not_run(is_whole, cli, gpu, monkeypatch):
    gpu.memory = 200_000_000
    if not is_whole:
        only(monkeypatch, "qwen4")
    finished = cli("check", "--backend", "cuda")
    lacking = [name for name in run.CONFIGS if name in LACKING]
    assert finished.status == 0
    assert f"cuda: all {3 * (len(run.CONFIGS) - len(lacking))} agree" in finished.out
    assert f"It does not run {', '.join(lacking)}." in finished.out


def test_a_hash_that_differs_is_status_1(cli, monkeypatch):
    only(monkeypatch, "gpt2")
    monkeypatch.setitem(PINNED, "gpt2", (*PINNED["gpt2"][:2], "0" * 12))
    finished = cli("check", "--backend", "cpu")
    assert finished.status == 1
    assert "1 of 6 differ.\n  gpt2 in int8\n" in finished.out


def test_a_gpu_that_goes_away_meanwhile_is_status_1(cli, gpu, monkeypatch):
    def digest(service):
        gpu.devices = 0
        return PINNED["llama"][0]

    only(monkeypatch)
    monkeypatch.setattr(run, "digest", digest)
    finished = cli("check", "--backend", "cuda")
    assert finished.status == 1
    assert "llama in int16: The cuda backend cannot start" in finished.out


def test_a_backend_that_cannot_start_is_status_2(cli, gpu, untried):
    gpu.broken = b"ScoreKeys"
    for backend, cause in ("cuda", "ScoreKeys"), ("torch", "promises no bits"):
        finished = cli("check", "--backend", backend)
        assert (finished.status, finished.out) == (2, "")
        assert cause in finished.err


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_passes_on_this_machines_gpu_or_says_why_it_cannot_start():
    command = [sys.executable, "-m", "logitd", "check", "--backend", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    try:
        device.open_device(0)
    except RuntimeError as error:
        assert (done.returncode, str(error) in done.stderr) == (2, True)  # noqa: PT017
    else:
        assert done.returncode == 0, done.stdout + done.stderr
