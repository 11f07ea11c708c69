"""How far each dtype and each peer is from our float32, on WikiText-2."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import inputs, torch_peers
from benchmarks.harness import Row, Setup, apart
from logitd._arrays import Floats

WINDOW, WINDOWS = 512, 4

Rows = Callable[[list[list[int]]], list[Floats]]
"""Gives every logprob after each token of some windows."""


def _ours(setup: Setup, dtype: str, windows: list[list[int]]) -> list[Floats]:
    with setup.load(dtype=dtype) as lm:
        return [lm.logprobs(window) for window in windows]


def _errors(setup: Setup, sides: dict[str, Rows]) -> dict[str, tuple[float, float]]:
    """Each side's mean distance from float32's logprob of the next token, and its mean KL."""
    texts = [inputs.passage(setup, number, WINDOW + 1) for number in range(WINDOWS)]
    windows = [text[:-1] for text in texts]
    exact, found = _ours(setup, "float32", windows), {}
    for name, side in sides.items():
        distances, divergences = [], []
        for text, p, q in zip(texts, exact, side(windows), strict=True):
            distances.append(np.abs(p - q)[np.arange(WINDOW), text[1:]].mean())
            divergences.append((np.exp(p) * (np.expm1(q - p) - (q - p))).sum(1).mean())
        found[name] = float(np.mean(distances)), float(np.mean(divergences))
    return found


def _in_llama_cpp(setup: Setup, file: Path) -> Rows:
    from benchmarks.llama_cpp_peer import whole_rows

    return partial(apart, whole_rows, setup, file)


def of_checkpoint(setup: Setup) -> Iterator[Row]:
    """llama.cpp takes part where the model is SmolLM2, which its peer can convert."""
    sides: dict[str, Rows] = {d: partial(_ours, setup, d) for d in ("int16", "bfloat16", "int8")}
    sides[peer := "transformers bfloat16"] = partial(apart, torch_peers.whole_rows, setup)
    if has_targets := "SmolLM2" in setup.model:
        from benchmarks.llama_cpp_peer import convert

        sides["llama.cpp Q8_0"] = _in_llama_cpp(setup, convert(setup, "Q8_0"))
    found = _errors(setup, sides)
    for dtype in "int16", "bfloat16", "int8":
        against = "llama.cpp Q8_0" if dtype == "int8" and has_targets else peer
        most = 1.15 if against != peer else None
        yield Row(f"distance, {dtype}", found[dtype][0], "nats", against, found[against][0])
        yield Row(f"KL, {dtype}", found[dtype][1], "nats", against, found[against][1], at_most=most)
    if has_targets:
        yield Row("distance, int16", found["int16"][0], "nats", "its bound", 0.002, at_most=1)


def of_file(setup: Setup) -> Iterator[Row]:
    """From float32 on that same file."""
    if (file := setup.gguf) is None:
        return
    quantised, against = replace(setup, model=str(file)), "llama.cpp on that file"
    sides: dict[str, Rows] = {d: partial(_ours, quantised, d) for d in ("int16", "int8")}
    found = _errors(quantised, sides | {against: _in_llama_cpp(setup, file)})
    yield Row(
        f"distance, {file.name}, int16", found["int16"][0], "nats", "its bound", 0.002, at_most=1
    )
    yield Row(
        f"KL, {file.name}, int8", found["int8"][1], "nats", against, found[against][1], at_most=1.15
    )
