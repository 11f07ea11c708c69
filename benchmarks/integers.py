"""`--dtype int8` and `int16`, against our float32 and the peers. The targets need VNNI."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import logitd
from benchmarks import (
    decoding,
    families,
    files,
    inputs,
    machine,
    quantised,
    rounding,
    torch_peers,
)
from benchmarks.decoding import GREEDY, SPEED, decode_speed, short_prompts
from benchmarks.harness import Row, Setup, at_its_best, in_turn, seconds
from logitd._backends.cpu.backend import CpuBackend
from logitd._interface.options import DEFAULT_MODEL
from logitd._models.loading.locate import locate
from logitd._models.source import ModelSource
from tests.support.reference import GRANITE

Speed = Callable[[logitd.LanguageModel, int], float]
"""Of a model, in the round that has this number."""


def _against_float32(
    setup: Setup, name: str, speed: Speed, targets: Mapping[str, float | None], **options: object
) -> Iterator[Row]:
    with ExitStack() as stack:
        models = {
            dtype: stack.enter_context(setup.load(dtype=dtype, draft=False, **options))
            for dtype in ("float32", *targets)
        }
        speeds = in_turn(setup.rounds, {key: partial(speed, lm) for key, lm in models.items()})
    for dtype, target in targets.items():
        yield Row(f"{name}, {dtype}", speeds[dtype], SPEED, "float32", speeds["float32"], target)


def _scoring(setup: Setup, name: str, length: int, **targets: float | None) -> Iterator[Row]:
    def speed(lm: logitd.LanguageModel, number: int) -> float:
        body = {"prompt": inputs.passage(setup, number, length + 1), "max_tokens": 0}
        return length / seconds(lambda: lm.complete(**body, echo=True, logprobs=0))

    return _against_float32(setup, f"{name}, windows of {length:,}", speed, targets)


def scoring(setup: Setup) -> Iterator[Row]:
    yield from _scoring(setup, "scoring", 288, int16=1.6, int8=2.7)
    against = "transformers bfloat16"
    peer = partial(torch_peers.score_window, setup, dtype="bfloat16")
    speeds, _ = rounding.scored_in_turn(setup, ["int16"], {against: peer})
    yield Row("scoring, int16", speeds["int16"], SPEED, against, speeds[against], 1.05)


def other_models(setup: Setup) -> Iterator[Row]:
    """Whatever `--model` is."""
    small = replace(setup, model=DEFAULT_MODEL)
    yield from _scoring(small, "135M", 256, int16=None, int8=2)
    yield from _scoring(replace(small, rounds=1), "135M", 8000, int16=None, int8=1.6)
    yield from _scoring(replace(setup, model=GRANITE), families.EXPERTS, 1024, int8=2)
    yield from _scoring(families.with_hybrid(small), families.HYBRID, 1024, int8=1.8)
    prompt = inputs.passage(small, 0, 8000)

    def speed(lm: logitd.LanguageModel, number: int) -> float:
        return decode_speed(lm, [*prompt, 100 + number], 32, **GREEDY)

    name = "135M, decode after 8,000 tokens"
    yield from _against_float32(small, name, speed, {"int16": 1.5, "int8": None})


def decode(setup: Setup) -> Iterator[Row]:
    speed = partial(quantised.decoding, setup)
    yield from _against_float32(setup, "decode", speed, {"int16": None, "int8": 1.7})


def against_q8_0(setup: Setup) -> Iterator[Row]:
    """We round the checkpoint at load, and the peers take its Q8_0 file."""
    from benchmarks.llama_cpp_peer import convert

    file = convert(setup, "Q8_0")
    against = "llama.cpp Q8_0"
    yield from rounding.against_file_in_llama_cpp(setup, file, "scoring", against, {"int8": 1})
    prompts, steps = partial(short_prompts, setup, streams=16), 24
    with setup.load(dtype="int8", draft=False) as lm:
        trials = decoding.peer_trials(setup, file, prompts, steps)
        trials["ours"] = lambda number: decode_speed(lm, prompts(number), steps, **GREEDY)
        speeds = in_turn(setup.rounds, trials)
    yield Row("decode-16, int8", speeds.pop("ours"), SPEED, *at_its_best(against, speeds), 2.5)


def sizes(setup: Setup) -> Iterator[Row]:
    line = {"completion": {"prompt": "The first result should not keep anyone waiting."}}
    runs: dict[str, list[files.Usage]] = {"float32": [], "int8": []}

    def start(dtype: str, _: int) -> float:
        runs[dtype].append(files.replay(setup, [line], "--dtype", dtype))
        return runs[dtype][-1].seconds

    times = in_turn(3, {dtype: partial(start, dtype) for dtype in runs})
    name = "start to first result, int8"
    yield Row(name, times["int8"], "s", "float32", times["float32"], at_most=1.5)
    # float32 keeps the checkpoint's weights as they are, and all else is alike.
    stored = machine.cost(setup.model).weight_bytes / files.MB
    ours = stored + runs["int8"][0].peak_mb - runs["float32"][0].peak_mb
    yield Row("memory of weights, int8", ours, "MB", "the checkpoint", stored, at_most=0.55)
    source = ModelSource(locate(setup.model, None))
    wide, narrow = (CpuBackend(source, dtype=dtype).slot_bytes / 1000 for dtype in runs)
    yield Row("memory of a cached token, int8", narrow, "kB", "float32", wide, at_most=0.55)
