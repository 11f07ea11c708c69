"""The commands and the server on torch, against the cpu backend."""

import json
import subprocess
import sys

import httpx
import numpy as np
import pytest

from tests.support.server import server_process
from tests.support.tiny import CORPUS, write_llama

pytestmark = pytest.mark.slow

TORCH = ["--backend", "torch"]
CPU = ["--backend", "cpu"]
TEXTS = CORPUS.strip().splitlines()


def logitd(*arguments):
    command = [sys.executable, "-m", "logitd", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("The torch backend runs" in done.stderr) != ("cpu" in arguments)
    return done.stdout


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def texts(tmp_path):
    return write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in TEXTS))


def test_score(tiny_model, texts, tmp_path):
    def rows(name, flags):
        logitd("score", texts, "--model", tiny_model, "--by", "word", "-o", tmp_path / name, *flags)
        return read_lines(tmp_path / name)

    expected = [pytest.approx(row, abs=1e-3) for row in rows("cpu.jsonl", CPU)]
    assert rows("torch.jsonl", TORCH) == expected


def test_perplexity(tiny_model, texts):
    command = "perplexity", texts, "--model", tiny_model, "--window", 16, "--json"
    found, expected = (json.loads(logitd(*command, *flags)) for flags in (TORCH, CPU))
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-5)


def test_compare(tiny_model, texts, tmp_path):
    other = write_llama(tmp_path / "other", seed=1)
    command = "compare", texts, "--model", tiny_model, "--against", other, "--json"
    found, expected = (json.loads(logitd(*command, *flags)) for flags in (TORCH, CPU))
    means = [each["candidates"][0]["kl"]["mean"] for each in (found, expected)]
    assert means[0] == pytest.approx(means[1], rel=1e-5)


def test_a_replay_resumes(tiny_model, tmp_path):
    lines = ({"id": str(n), "completion": {"prompt": text}} for n, text in enumerate(TEXTS))
    command = "replay", write_lines(tmp_path / "in.jsonl", lines), "--model", tiny_model, "-o"
    found, expected = tmp_path / "torch.jsonl", tmp_path / "cpu.jsonl"
    logitd(*command, found, *TORCH)
    kept = "".join(found.read_text().splitlines(keepends=True)[:3])
    found.write_text(kept)
    logitd(*command, found, "--resume", *TORCH)
    assert found.read_text().startswith(kept)
    logitd(*command, expected, *CPU)
    for pair in zip(read_lines(found), read_lines(expected), strict=True):
        np.testing.assert_allclose(*map(logprobs_in, pair), atol=1e-3)


def logprobs_in(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def test_the_server(tiny_model):
    def answer(flags):
        body = {"prompt": TEXTS[0], "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 8}
        with server_process(tiny_model, *flags) as server:
            assert ("The torch backend runs" in server.log) == (flags is TORCH)
            return logprobs_in(httpx.post(f"{server.url}/v1/completions", json=body).json())

    np.testing.assert_allclose(answer(TORCH), answer(CPU), atol=1e-3)
