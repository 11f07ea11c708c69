"""Whole runs of the command line: start-up, memory, scaling and accuracy."""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import inputs, machine, torch_peers
from benchmarks.harness import Row, Setup, apart, in_turn
from tests.support.reference import PYTHIA
from tests.support.tiny import VOCAB_SIZE, write_llama

MB = 10**6


class Usage(NamedTuple):
    seconds: float
    peak_mb: float


def _measure(arguments: list[str]) -> Usage:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return Usage(time.perf_counter() - start, usage.ru_maxrss * unit / MB)


def run_python(*arguments: object) -> Usage:
    # A child's peak starts from its parent's size, so the parent must be small.
    return apart(_measure, list(map(str, arguments)))


def _results(setup: Setup) -> Path:
    return setup.scratch / "results.jsonl"


def replay(setup: Setup, lines: Iterable[dict[str, Any]], *flags: str) -> Usage:
    source = setup.scratch / "requests.jsonl"
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    output = ["-o", _results(setup), "--overwrite"]
    return run_python("-m", "logitd", "replay", source, *output, *setup.flags(), *flags)


def start(setup: Setup) -> Iterator[Row]:
    text = "The first result should not keep anyone waiting."
    peer = ["-c", torch_peers.FIRST_RESULT, setup.model, setup.threads, text]
    trials = {
        "ours": lambda _: replay(setup, [{"completion": {"prompt": text}}]).seconds,
        "peer": lambda _: run_python(*peer).seconds,
    }
    times = in_turn(3, trials)
    yield Row("start to first result", times["ours"], "s", "transformers", times["peer"], 2)


def peak_memory(setup: Setup, windows: int) -> Row:
    bound = machine.cost(setup.model).weight_bytes / MB + 128 + 600
    prompts = (inputs.passage(setup, number, 1024) for number in range(windows))
    lines = ({"completion": {"prompt": prompt}} for prompt in prompts)
    peak = replay(setup, lines, "--cache-memory", "128MB").peak_mb
    name = f"peak memory, {windows} windows"
    return Row(name, peak, "MB", "weights + 128 MB cache + 600 MB", bound, at_most=1)


def memory(setup: Setup) -> Iterator[Row]:
    return (peak_memory(setup, windows) for windows in (2, 20))


def scaling(setup: Setup) -> Iterator[Row]:
    tiny = replace(setup, model=str(write_llama(setup.scratch / "tiny")))

    def run(count: int) -> Usage:
        choose = random.Random(count).choices
        prompts = (choose(range(VOCAB_SIZE), k=16) for _ in range(count))
        return replay(tiny, ({"completion": {"prompt": prompt}} for prompt in prompts))

    few, many = run(10_000), run(100_000)
    name = "100,000 short lines, tiny model"
    yield Row(name, many.seconds, "s", "10,000 lines", few.seconds, at_most=11)
    yield Row(name, many.peak_mb, "MB", "10,000 lines", few.peak_mb, at_most=1.3)


def piqa(setup: Setup) -> Iterator[Row]:
    questions = inputs.piqa(setup)
    bodies = ({"prompt": prompt, "continuations": options} for prompt, options, _ in questions)
    replay(replace(setup, model=PYTHIA), ({"loglikelihood": body} for body in bodies))
    right = 0
    with _results(setup).open("rb") as results:
        for line, (_, _, label) in zip(results, questions, strict=True):
            first, second = (choice["logprob"] for choice in json.loads(line)["choices"])
            right += (second > first) == label
    name = f"PIQA, pythia-70m, of {len(questions):,}"
    yield Row(name, right, "right", "published by EleutherAI", 0.5947 * len(questions))
