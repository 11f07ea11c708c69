"""Scoring with `--dtype bfloat16`, against peers that round too. The targets are for a processor
with AVX-512 BF16."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import inputs, torch_peers
from benchmarks.harness import Row, Setup, other_process
from benchmarks.scoring import _agree, _echo

WINDOW = 256
NAME = "perplexity, `--dtype bfloat16`"

# Gives the seconds that a window took, and its logprobs.
Scorer = Callable[[list[int]], tuple[float, list[float]]]


def _windows(setup: Setup) -> list[list[int]]:
    return [inputs.passage(setup, number, WINDOW + 1) for number in range(setup.rounds)]


def _in_turn(
    setup: Setup, windows: list[list[int]], peer: Scorer
) -> tuple[list[float], list[list[float]]]:
    """Our median speed and the peer's, and the logprobs that each found."""
    taken: tuple[list[float], list[float]] = [], []
    found: list[list[float]] = [[], []]
    with other_process() as process:
        for window in windows:
            seconds, (logprobs,) = _echo(setup, [window], dtype="bfloat16")
            for side, run in enumerate(
                [(seconds, logprobs), process.submit(peer, window).result()]
            ):
                taken[side].append(run[0])
                found[side] += run[1]
    return [WINDOW / float(np.median(each)) for each in taken], found


def against_transformers(setup: Setup) -> Iterator[Row]:
    windows, against = _windows(setup), "transformers bfloat16"
    peer = partial(torch_peers.score_window, setup, dtype="bfloat16")
    (ours, theirs), found = _in_turn(setup, windows, peer)
    yield Row(NAME, ours, "tokens/s", against, theirs, 1.1)
    exact = np.concatenate(_echo(setup, windows)[1])
    ours, theirs = np.abs(found - exact).mean(1).tolist()
    yield Row("its mean error from float32", ours, "nats", against, theirs, at_most=0.333)


def against_llama_cpp(setup: Setup) -> Iterator[Row]:
    """On the checkpoint, and on the file that --gguf names."""
    from benchmarks import llama_cpp_peer

    def compare(model: Setup, file: Path, name: str, against: str, target: float) -> Row:
        peer = partial(llama_cpp_peer.score_window, setup, file)
        (ours, theirs), found = _in_turn(model, _windows(setup), peer)
        _agree(
            [float(np.mean(found[0]))], [float(np.mean(found[1]))], 0.05, "llama.cpp, on average"
        )
        return Row(name, ours, "tokens/s", against, theirs, target)

    yield compare(setup, llama_cpp_peer.convert(setup, "BF16"), NAME, "llama.cpp BF16", 1.4)
    if file := setup.gguf:
        quantised = replace(setup, model=str(file))
        yield compare(quantised, file, f"{NAME}, {file.name}", "llama.cpp on that file", 1.3)
