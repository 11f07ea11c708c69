"""The decoding workloads. Drafting is off except where it is the subject."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import logitd
from benchmarks import inputs, machine
from benchmarks.harness import Row, Setup, at_its_best, in_turn, seconds
from logitd._interface.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from benchmarks.llama_cpp_peer import Decoder

PROMPT, STEPS = 32, 95
GREEDY = {"temperature": 0, "ignore_eos": True}
SPEED = "tokens/s"

CODE = '''def summarise(orders, tax_rate):
    """Return the total price and the number of items of each customer."""
    result = {}
    for order in orders:
        customer = order["customer"]
        price = order["unit_price"] * order["quantity"] * (1 + tax_rate)
        if customer not in result:
            result[customer] = {"price": 0.0, "items": 0}
        result[customer]["price"] += price
        result[customer]["items"] += order["quantity"]
    return result
'''
EDIT = f"{CODE}\n# The same function, with the variable `result` renamed to `totals`:\ndef"
PROSE = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "What should I think about before adopting a dog?",
    "Describe how bread is made.",
    "Compare trains and planes for a long trip.",
]


def decode_speed(lm: logitd.LanguageModel, prompts: Any, steps: int, **body: Any) -> float:
    """The prompts are run beforehand, and that also yields the first token."""
    lm.complete(prompt=prompts, max_tokens=1)
    replies = []
    taken = seconds(
        lambda: replies.append(lm.complete(prompt=prompts, max_tokens=steps + 1, **body))
    )
    return (replies[0].usage.completion_tokens - len(replies[0].choices)) / taken


def short_prompts(setup: Setup, number: int, streams: int = 1) -> list[list[int]]:
    return [inputs.passage(setup, number * streams + i, PROMPT) for i in range(streams)]


def _peer_trial(
    peer: "Decoder", prompts: Callable[[int], list[list[int]]], steps: int
) -> Callable[[int], float]:
    def trial(number: int) -> float:
        peer.prefill(prompts(number))
        return peer.tokens_per_second(steps)

    return trial


def peer_trials(
    setup: Setup,
    precision: str | Path,
    prompts: Callable[[int], list[list[int]]],
    steps: int,
) -> dict[Any, Callable[[int], float]]:
    """One for each of llama.cpp's settings."""
    from benchmarks.llama_cpp_peer import SETTINGS, Decoder

    streams, context = len(prompts(0)), len(prompts(0)[0]) + steps + 1
    peers = {setting: Decoder(setup, streams, context, precision, setting) for setting in SETTINGS}
    return {setting: _peer_trial(peer, prompts, steps) for setting, peer in peers.items()}


def _decode(setup: Setup, name: str, streams: int, target: float) -> Iterator[Row]:
    prompts, precisions = partial(short_prompts, setup, streams=streams), ("F16", "Q8_0")
    with setup.load(draft=False) as lm:
        trials: dict[Any, Callable[[int], float]] = {
            (precision, setting): trial
            for precision in precisions
            for setting, trial in peer_trials(setup, precision, prompts, STEPS).items()
        }
        trials["ours"] = lambda number: decode_speed(lm, prompts(number), STEPS, **GREEDY)
        if streams == 1:
            size = machine.cost(setup.model).weight_bytes
            trials["limit"] = lambda _: machine.memory_bandwidth(setup.threads) / size
        speeds = in_turn(setup.rounds, trials)
    ours, limit = speeds.pop("ours"), speeds.pop("limit", None)
    for precision, least in zip(precisions, (target, None), strict=True):
        own = {setting: speed for (kind, setting), speed in speeds.items() if kind == precision}
        yield Row(name, ours, SPEED, *at_its_best(f"llama.cpp {precision}", own), least)
    if limit is not None:
        yield Row(name, ours, SPEED, "the memory limit", limit, 0.9)


def decode(setup: Setup) -> Iterator[Row]:
    return _decode(setup, "decode", 1, 1.0)


def decode_16(setup: Setup) -> Iterator[Row]:
    return _decode(setup, "decode-16", 16, 2.0)


def against_file(
    setup: Setup, file: Path, name: str, against: str, targets: Mapping[str, float]
) -> Iterator[Row]:
    """One stream in each dtype of `targets`, against llama.cpp on a file of the same weights."""
    prompts, steps = partial(short_prompts, setup), 32
    with ExitStack() as stack:
        trials = peer_trials(setup, file, prompts, steps)
        for dtype in targets:
            lm = stack.enter_context(setup.load(draft=False, dtype=dtype))
            trials[dtype] = lambda number, lm=lm: decode_speed(lm, prompts(number), steps, **GREEDY)
        speeds = in_turn(setup.rounds, trials)
    ours = {dtype: speeds.pop(dtype) for dtype in targets}
    best = at_its_best(against, speeds)
    for dtype, target in targets.items():
        yield Row(f"{name}, {dtype}", ours[dtype], SPEED, *best, target)


def long_decode(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import Decoder, Setting

    prompt, steps = inputs.passage(setup, 0, 8000), 32
    trials: dict[Any, Callable[[int], float]] = {}
    for setting in Setting(flash=True), Setting(flash=False):
        peer = Decoder(setup, 1, 8192, "F16", setting)
        peer.prefill([prompt])
        trials[setting] = lambda _, peer=peer: peer.tokens_per_second(steps)
    with setup.load(draft=False) as lm:
        trials["ours"] = lambda number: decode_speed(lm, [*prompt, 100 + number], steps, **GREEDY)
        speeds = in_turn(setup.rounds, trials)
    name, ours = "decode after 8,000 tokens", speeds.pop("ours")
    yield Row(name, ours, SPEED, *at_its_best("llama.cpp F16", speeds))


def rollouts(setup: Setup) -> Iterator[Row]:
    body = {"n": 64, "ignore_eos": True}
    with setup.load(draft=False) as lm:

        def after(length: int) -> Callable[[int], float]:
            prompt = inputs.passage(setup, 0, length)
            return lambda number: decode_speed(lm, [*prompt[:-1], 100 + number], 32, seed=1, **body)

        speeds = in_turn(setup.rounds, {"long": after(2000), "short": after(PROMPT)})
    name = "64 rollouts after 2,000 tokens"
    yield Row(name, speeds["long"], SPEED, "the same after 32", speeds["short"])


def drafting(setup: Setup) -> Iterator[Row]:
    encode, steps = inputs.tokenizer(setup.model).encode, 110
    edit = encode(EDIT).tolist()

    def edits(_: int) -> float:
        with setup.load() as lm:
            return decode_speed(lm, edit, steps, **GREEDY)

    trials = peer_trials(setup, "F16", lambda _: [edit], steps) | {"ours": edits}
    speeds = in_turn(setup.rounds, trials)
    name, ours = "editing code, drafting", speeds.pop("ours")
    yield Row(name, ours, SPEED, *at_its_best("llama.cpp F16, with no drafts", speeds), 1.5)

    def writes(lm: logitd.LanguageModel) -> Callable[[int], float]:
        def trial(number: int) -> float:
            prompt = f"<|im_start|>user\n{PROSE[number % len(PROSE)]}<|im_end|>\n"
            prompt += "<|im_start|>assistant\n"
            return decode_speed(lm, prompt, steps, seed=number, temperature=0.8, ignore_eos=True)

        return trial

    with setup.load() as on, setup.load(draft=False) as off:
        speeds = in_turn(2 * setup.rounds, {"on": writes(on), "off": writes(off)})
    yield Row("sampled prose, drafting", speeds["on"], SPEED, "drafting off", speeds["off"], 0.97)


def crowded(setup: Setup) -> Iterator[Row]:
    def trial(lm: logitd.LanguageModel, busy: bool) -> Callable[[int], float]:
        def run(number: int) -> float:
            with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as neighbour:
                try:
                    return decode_speed(lm, short_prompts(setup, number), 2 * STEPS, **GREEDY)
                finally:
                    neighbour.kill()

        return run

    with setup.load(draft=False) as ours, setup.load(draft=False, threads=1) as single:
        speeds = in_turn(setup.rounds, {"ours": trial(ours, True), "one": trial(single, False)})
    name = "decode beside a busy process"
    yield Row(name, speeds["ours"], SPEED, "one thread alone", speeds["one"], 0.9)


def draft_model(setup: Setup) -> Iterator[Row]:
    """`--model` is larger than 135M, which drafts for it."""

    def chats(lm: logitd.LanguageModel, temperature: float, number: int) -> float:
        prompt = f"<|im_start|>user\n{PROSE[number % len(PROSE)]}<|im_end|>\n"
        prompt += "<|im_start|>assistant\n"
        body = {"seed": number, "temperature": temperature, "ignore_eos": True}
        return decode_speed(lm, prompt, 64, **body)

    for dtype in "float32", "int8":
        for temperature, target in (0, 1.7), (0.7, 1.3):
            with (
                setup.load(dtype=dtype, draft_model=DEFAULT_MODEL) as on,
                setup.load(dtype=dtype, draft=False) as off,
            ):
                trials = {lm: partial(chats, lm, temperature) for lm in (on, off)}
                speeds = in_turn(setup.rounds, trials)
            name = f"chat at temperature {temperature}, {dtype}, with 135M as the draft"
            yield Row(name, speeds[on], SPEED, "no drafts", speeds[off], target)
