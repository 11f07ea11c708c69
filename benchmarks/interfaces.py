"""The gain of int8 over float32 through each way in, on short texts and on long ones."""

import csv
from collections.abc import Callable, Iterator
from functools import partial

import httpx

from benchmarks import torch_peers
from benchmarks.files import run_python
from benchmarks.harness import Row, Setup, apart, seconds
from tests.support.server import running_server

# The words of a text, and the number of texts.
_SHAPES = {"short": (8, 160), "long": (400, 4)}


def _texts(setup: Setup, words: int, count: int) -> list[str]:
    every = (setup.data / "wikitext2-test.txt").read_text(encoding="utf-8")[:100_000].split()
    return [" ".join(every[i * words : (i + 1) * words]) for i in range(count)]


def _command(setup: Setup, arguments: list[str], texts: list[str], dtype: str) -> float:
    """With its start."""
    with (source := setup.scratch / "texts.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])
    output = ["-o", setup.scratch / "texts-out.csv", "--overwrite", "--dtype", dtype]
    return run_python("-m", "logitd", *arguments, source, *output, *setup.flags()).seconds


def _harness(setup: Setup, texts: list[str], dtype: str) -> float:
    pairs = [(text[: len(text) // 2], text[len(text) // 2 :]) for text in texts]
    return apart(torch_peers.harness_loglikelihoods, setup, "logitd", pairs, dtype)[0]


def _http(setup: Setup, texts: list[str], dtype: str) -> float:
    body = {"prompt": texts, "echo": True, "logprobs": 0, "max_tokens": 0}
    with running_server(setup.model, "--threads", setup.threads, "--dtype", dtype) as url:
        post = partial(httpx.post, f"{url}/v1/completions", json=body, timeout=600)
        return seconds(lambda: post().raise_for_status())


def _python(setup: Setup, texts: list[str], dtype: str) -> float:
    with setup.load(dtype=dtype) as lm:
        return seconds(lambda: lm.score(texts))


def int8(setup: Setup) -> Iterator[Row]:
    labelling = ["classify", "--labels", "history,sport", "--prompt", "{text}\\nTopic:"]
    ways: dict[str, Callable[[list[str], str], float]] = {
        "`score`": partial(_command, setup, ["score"]),
        "`classify`": partial(_command, setup, labelling),
        "`lm-eval`": partial(_harness, setup),
        "HTTP": partial(_http, setup),
        "`lm.score`": partial(_python, setup),
    }
    for shape, (words, count) in _SHAPES.items():
        texts = _texts(setup, words, count)
        for way, taken in ways.items():
            name = f"{way}, {count} {shape} texts, int8"
            yield Row(name, taken(texts, "int8"), "s", "float32", taken(texts, "float32"), 2)
