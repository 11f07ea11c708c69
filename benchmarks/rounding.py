"""Scoring with `--dtype bfloat16`, against peers that round too. The targets are for a processor
with AVX-512 BF16."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import inputs, torch_peers
from benchmarks.harness import Row, Setup, at_its_best, in_turn, other_process
from benchmarks.scoring import _agree, _echo

WINDOW = 256
NAME = "perplexity, `--dtype bfloat16`"

# Gives the seconds that a window took, and its logprobs.
Scorer = Callable[[list[int]], tuple[float, list[float]]]


def _windows(setup: Setup) -> list[list[int]]:
    return [inputs.passage(setup, number, WINDOW + 1) for number in range(setup.rounds)]


def scored_in_turn(
    setup: Setup, dtypes: Sequence[str], peers: Mapping[Any, Scorer]
) -> tuple[dict[Any, float], dict[Any, list[float]]]:
    """The median speed of each of our dtypes and of each peer, and the logprobs that it found."""
    windows, found = _windows(setup), defaultdict(list)
    with other_process() as process:

        def trial(side: Any, number: int) -> float:
            if side in peers:
                taken, logprobs = process.submit(peers[side], windows[number]).result()
            else:
                taken, (logprobs,) = _echo(setup, [windows[number]], dtype=side)
            found[side] += logprobs
            return WINDOW / taken

        speeds = in_turn(setup.rounds, {side: partial(trial, side) for side in (*dtypes, *peers)})
    return speeds, found


def against_transformers(setup: Setup) -> Iterator[Row]:
    windows, against = _windows(setup), "transformers bfloat16"
    peer = partial(torch_peers.score_window, setup, dtype="bfloat16")
    speeds, found = scored_in_turn(setup, ["bfloat16"], {against: peer})
    yield Row(NAME, speeds["bfloat16"], "tokens/s", against, speeds[against], 1.1)
    exact = np.concatenate(_echo(setup, windows)[1])
    ours, theirs = np.abs([*found.values()] - exact).mean(1).tolist()
    yield Row("its mean error from float32", ours, "nats", against, theirs, at_most=0.333)


def against_file_in_llama_cpp(
    setup: Setup, file: Path, name: str, against: str, targets: Mapping[str, float | None]
) -> Iterator[Row]:
    """A row for each dtype of `targets`, against the best of llama.cpp's settings."""
    from benchmarks.llama_cpp_peer import SETTINGS, score_window

    peers = {setting: partial(score_window, setup, file, setting) for setting in SETTINGS}
    speeds, found = scored_in_turn(setup, list(targets), peers)
    means = [float(np.mean(logprobs)) for logprobs in found.values()]
    _agree(means[:1] * len(means), means, 0.05, "llama.cpp, on average")
    best = at_its_best(against, {setting: speeds[setting] for setting in SETTINGS})
    for dtype, target in targets.items():
        yield Row(f"{name}, {dtype}", speeds[dtype], "tokens/s", *best, target)


def against_llama_cpp(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import convert

    file, targets = convert(setup, "BF16"), {"bfloat16": 1.4}
    return against_file_in_llama_cpp(setup, file, "perplexity", "llama.cpp BF16", targets)
