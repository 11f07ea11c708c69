"""The decoding workloads. Drafting is off except where it is the subject."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import logitd
from benchmarks import inputs, machine
from benchmarks.harness import Row, Setup, in_turn, seconds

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


def _decode(setup: Setup, name: str, streams: int, target: float) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import Decoder

    def prompts(number: int) -> list[list[int]]:
        return short_prompts(setup, number, streams)

    kinds = [("F16", True), ("F16", False), ("Q8_0", True)]
    with setup.load(draft=False) as lm:
        trials = {"ours": lambda number: decode_speed(lm, prompts(number), STEPS, **GREEDY)}
        if streams == 1:
            size = machine.cost(setup.model).weight_bytes
            trials["limit"] = lambda _: machine.memory_bandwidth(setup.threads) / size
        for precision, flash in kinds:
            peer = Decoder(setup, streams, PROMPT + STEPS + 1, precision, flash)
            trials[f"{precision} {flash}"] = _peer_trial(peer, prompts, STEPS)
        speeds = in_turn(setup.rounds, trials)
    ours, best = speeds["ours"], max(speeds["F16 True"], speeds["F16 False"])
    yield Row(name, ours, SPEED, "llama.cpp F16", best, target)
    yield Row(name, ours, SPEED, "llama.cpp Q8_0 (changes the model)", speeds["Q8_0 True"])
    if streams == 1:
        yield Row(name, ours, SPEED, "the memory limit", speeds["limit"], 0.9)


def decode(setup: Setup) -> Iterator[Row]:
    return _decode(setup, "decode", 1, 1.0)


def decode_16(setup: Setup) -> Iterator[Row]:
    return _decode(setup, "decode-16", 16, 2.0)


def against_file(setup: Setup, file: Path, name: str, against: str) -> Row:
    """One stream, against llama.cpp on a file of the same weights."""
    from benchmarks.llama_cpp_peer import Decoder

    prompts, steps = partial(short_prompts, setup), 32
    with setup.load(draft=False) as lm:
        trials = {"ours": lambda number: decode_speed(lm, prompts(number), steps, **GREEDY)}
        for flash in (True, False):
            peer = Decoder(setup, 1, 256, file, flash)
            trials[f"flash {flash}"] = _peer_trial(peer, prompts, steps)
        speeds = in_turn(setup.rounds, trials)
    return Row(name, speeds.pop("ours"), SPEED, against, max(speeds.values()), 1.0)


def long_decode(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import Decoder

    prompt, steps = inputs.passage(setup, 0, 8000), 32
    peer = Decoder(setup, 1, 8192)
    peer.prefill([prompt])
    with setup.load(draft=False) as lm:

        def ours(number: int) -> float:
            return decode_speed(lm, [*prompt, 100 + number], steps, **GREEDY)

        speeds = in_turn(
            setup.rounds, {"ours": ours, "peer": lambda _: peer.tokens_per_second(steps)}
        )
    yield Row("decode after 8,000 tokens", speeds["ours"], SPEED, "llama.cpp F16", speeds["peer"])


def rollouts(setup: Setup) -> Iterator[Row]:
    body = {"n": 64, "ignore_eos": True}
    with setup.load(draft=False) as lm:

        def after(length: int) -> Callable[[int], float]:
            prompt = inputs.passage(setup, 0, length)
            return lambda number: decode_speed(lm, [*prompt[:-1], 100 + number], 32, seed=1, **body)

        speeds = in_turn(setup.rounds, {"long": after(2000), "short": after(PROMPT)})
    name = "64 rollouts after 2,000 tokens"
    yield Row(name, speeds["long"], SPEED, "the same after 32", speeds["short"], 0.75)


def drafting(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import Decoder

    encode, steps = inputs.tokenizer(setup.model).encode, 110
    edit = encode(EDIT).tolist()

    def edits(_: int) -> float:
        with setup.load() as lm:
            return decode_speed(lm, edit, steps, **GREEDY)

    peer = _peer_trial(Decoder(setup, 1, 512), lambda _: [edit], steps)
    speeds = in_turn(setup.rounds, {"ours": edits, "peer": peer})
    yield Row("editing code, drafting", speeds["ours"], SPEED, "llama.cpp F16", speeds["peer"], 1.5)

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
