"""What steering, HTTP and many choices cost beside plain decoding."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from benchmarks import inputs
from benchmarks.decoding import GREEDY, SPEED, STEPS, decode_speed, short_prompts
from benchmarks.harness import Row, Setup, in_turn, seconds
from tests.support.samplers import sampler
from tests.support.server import running_server

# One long string, so that the mask is wide and the schema forces almost nothing.
SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2000}},
    "required": ["story"],
}
FORCED = (
    "The committee met on the first Monday of the month to review the harbour accounts, and "
    "after a long discussion it agreed that the lighthouse should be painted before the winter, "
    "that the keeper should be given a second boat, and that the price of a mooring should stay "
    "as it is until the new pier has been finished and inspected by the county engineer."
)


def steering(setup: Setup) -> Iterator[Row]:
    bodies: dict[str, dict[str, Any]] = {
        "free decoding": {"ignore_eos": True},
        "decode under a schema": {"json_schema": SCHEMA},
        "decode under an idle program": {"sampler_wasm": sampler(), "ignore_eos": True},
        "text that a grammar forces": {"structured_outputs": {"choice": [FORCED]}},
    }
    with setup.load(draft=False) as lm:

        def trial(index: int, body: dict[str, Any]) -> Callable[[int], float]:
            lm.complete(prompt="Compile it.", max_tokens=1, **body)
            return lambda number: decode_speed(
                lm, short_prompts(setup, number * len(bodies) + index), STEPS, seed=1, **body
            )

        trials = {name: trial(index, body) for index, (name, body) in enumerate(bodies.items())}
        speeds = in_turn(2 * setup.rounds, trials)
    free = speeds.pop("free decoding")
    for (name, speed), target in zip(speeds.items(), (0.95, 0.95, 3), strict=True):
        yield Row(name, speed, SPEED, "free decoding", free, target)


@contextmanager
def _client(setup: Setup) -> Iterator[httpx.Client]:
    with (
        running_server(setup.model, "--threads", setup.threads, "--no-draft") as url,
        httpx.Client(base_url=url, timeout=600) as client,
    ):
        yield client


def http(setup: Setup) -> Iterator[Row]:
    def streamed(client: httpx.Client, number: int) -> float:
        body = {"prompt": short_prompts(setup, number), "top_p": 0.9, "logprobs": 5, "seed": 1}
        client.post("/v1/completions", json=body | {"max_tokens": 1}).raise_for_status()
        body |= {"max_tokens": STEPS + 1, "ignore_eos": True, "stream": True}
        start, tokens = time.perf_counter(), 0
        with client.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens += sum(
                        len(c["logprobs"]["tokens"]) for c in json.loads(line[6:])["choices"]
                    )
        return (tokens - 1) / (time.perf_counter() - start)

    with _client(setup) as client, setup.load(draft=False) as lm:
        trials = {
            "http": lambda number: streamed(client, number),
            "bare": lambda number: decode_speed(lm, short_prompts(setup, number), STEPS, **GREEDY),
        }
        speeds = in_turn(2 * setup.rounds, trials)
    name = "decode, streamed over HTTP with top_p and logprobs"
    yield Row(name, speeds["http"], SPEED, "greedy, in process", speeds["bare"], 0.9)


def million(setup: Setup) -> Iterator[Row]:
    question = inputs.tokenizer(setup.model).encode("\nIs that true? Answer 0 or 1.\nAnswer: ")

    def trial(client: httpx.Client, n: int, ending: list[int]) -> Callable[[int], float]:
        def run(number: int) -> float:
            # A first token of its own keeps each prompt cold.
            prompt = [1000 + 4 * number + 2 * bool(ending) + (n > 1)]
            prompt += inputs.passage(setup, number, 99 - len(ending)) + ending
            body = {"prompt": prompt, "max_tokens": 1, "n": n, "aggregate": True}
            return seconds(lambda: client.post("/v1/completions", json=body).raise_for_status())

        return run

    with _client(setup) as client:
        for name, ending in ("a 0-or-1 question", question.tolist()), ("open text", []):
            trials = {"million": trial(client, 10**6, ending), "one": trial(client, 1, ending)}
            times = in_turn(4 * setup.rounds, trials)
            name = f"a million choices over HTTP, {name}"
            yield Row(name, times["million"], "s", "one choice", times["one"], at_most=1.4)
