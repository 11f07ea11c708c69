"""A quantised GGUF file against the same model's safetensors, and against llama.cpp."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import logitd
from benchmarks import inputs
from benchmarks.decoding import GREEDY, SPEED, against_file, decode_speed, short_prompts
from benchmarks.files import MB, replay
from benchmarks.harness import Row, Setup, in_turn, seconds

CACHE_MB, WINDOW, STEPS = 256, 288, 32
CACHE = f"{CACHE_MB}MB"


def scoring(setup: Setup, lm: logitd.LanguageModel, number: int) -> float:
    window = inputs.passage(setup, number, WINDOW + 1)
    body = {"prompt": window, "echo": True, "logprobs": 0, "max_tokens": 0}
    return WINDOW / seconds(lambda: lm.complete(**body))


def decoding(setup: Setup, lm: logitd.LanguageModel, number: int) -> float:
    return decode_speed(lm, short_prompts(setup, number), STEPS, **GREEDY)


def against_safetensors(setup: Setup) -> Iterator[Row]:
    if setup.gguf is None:
        return
    quantised, name = replace(setup, model=str(setup.gguf)), setup.gguf.name

    def start(model: Setup) -> Callable[[int], float]:
        return lambda _: replay(model, [{"completion": {"prompt": "One token"}}]).seconds

    times = in_turn(3, {"ours": start(quantised), "full": start(setup)})
    yield Row(f"start, {name}", times["ours"], "s", "safetensors", times["full"], at_most=1.5)

    lines = ({"completion": {"prompt": inputs.passage(setup, i, WINDOW)}} for i in range(2))
    peak = replay(quantised, lines, "--cache-memory", CACHE).peak_mb
    bound = 1.2 * setup.gguf.stat().st_size / MB + CACHE_MB + 300
    yield Row(f"peak memory, {name}", peak, "MB", "1.2 x file + cache + 300 MB", bound, at_most=1)

    options = {"cache_memory": CACHE, "draft": False}
    with quantised.load(**options) as ours, setup.load(**options) as full:
        for label, speed, target in [("scoring", scoring, 0.9), ("decode", decoding, 1.5)]:
            trials = {"ours": partial(speed, setup, ours), "full": partial(speed, setup, full)}
            speeds = in_turn(setup.rounds, trials)
            yield Row(
                f"{label}, {name}", speeds["ours"], SPEED, "safetensors", speeds["full"], target
            )


def against_llama_cpp(setup: Setup) -> Iterator[Row]:
    if (file := setup.gguf) is None:
        return
    from benchmarks.llama_cpp_peer import score_window

    def peer_scoring(number: int) -> float:
        return WINDOW / score_window(setup, file, inputs.passage(setup, number, WINDOW + 1))[0]

    quantised, against = replace(setup, model=str(file)), "llama.cpp on that file"
    with quantised.load(cache_memory=CACHE, draft=False) as lm:
        speeds = in_turn(setup.rounds, {"ours": partial(scoring, setup, lm), "peer": peer_scoring})
        yield Row(f"scoring, {file.name}", speeds["ours"], SPEED, against, speeds["peer"], 0.9)
    yield against_file(quantised, file, f"decode, {file.name}", against)
