"""Puts a server of its own under load, and prints a verdict on each thing that must hold.

python -m benchmarks.load [--model M] [--clients 200] [--seconds 120] [PART ...]
"""

import argparse
import asyncio
import collections
import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from benchmarks import pressure
from benchmarks.hard_inputs import words
from logitd._interface.options import DEFAULT_MODEL
from logitd._protocol.streams import fold
from tests.support.samplers import sampler
from tests.support.server import server_process

PATIENCE = 180
"""Seconds that any one request may take."""
LEAVING_SHARE = 0.2
SCHEMA = {
    "type": "object",
    "properties": {"calm": {"type": "boolean"}, "ships": {"type": "integer", "maximum": 99}},
    "required": ["calm", "ships"],
}
WASM = sampler()


def scoring(prompt):
    return {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}


def random_request(rng):
    text = words(rng, rng.randint(8, 24))
    sampling = {"max_tokens": 12, "seed": rng.getrandbits(31), "logprobs": 1}
    chat = {"messages": [{"role": "user", "content": text}], "logprobs": True, "stream": True}
    return rng.choice(
        [
            scoring([f"{text} {words(rng, 3)}" for _ in range(3)]),
            sampling | chat | {"top_p": 0.9, "n": 2},
            sampling | {"prompt": text, "json_schema": SCHEMA, "stream": rng.random() < 0.5},
            sampling | {"prompt": text, "sampler_wasm": WASM},
        ]
    )


def connect(server):
    # Plain HTTP on loopback: loading certificates for each of 200 clients would only cost time.
    return httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, verify=False, trust_env=False)


async def ask(client, body):
    """The status, and the choices if it went well."""
    response = await client.post("/v1", json=body)
    if response.status_code != 200:
        return response.status_code, None
    if not body.get("stream"):
        return 200, response.json()["choices"]
    *events, last = response.content.split(b"\n\n")[:-1]
    if last != b"data: [DONE]":
        return "error event", None
    return 200, fold(json.loads(event.removeprefix(b"data:")) for event in events)["choices"]


async def timed(client, body, expected=200):
    data = json.dumps(body).encode()
    started = time.perf_counter()
    response = await client.post("/v1", content=data)
    assert response.status_code == expected, response.text[:300]
    return time.perf_counter() - started


async def stats(client):
    return (await client.get("/v1/stats")).json()


async def settle(client):
    """The stats once the engine has had a while to notice the last departures."""
    for _ in range(100):
        now = await stats(client)
        if not (now["active"] or now["queued"] or now["request_memory_used"]):
            break
        await asyncio.sleep(0.1)
    return now


@dataclass
class Tally:
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    compared: int = 0
    different: int = 0


async def one_client(server, rng, known, deadline, tally):
    """Half of its requests have a known reply. The rest are new, and keep the cache turning."""
    last_wait = 1.0
    async with connect(server) as client:
        while (started := time.monotonic()) < deadline:
            body, alone = rng.choice(known) if rng.random() < 0.5 else (random_request(rng), None)
            leaves = rng.random() < LEAVING_SHARE
            if leaves and body["max_tokens"]:
                body, alone = body | {"max_tokens": 200, "ignore_eos": True}, None
            try:
                async with asyncio.timeout(rng.uniform(0, last_wait) if leaves else PATIENCE):
                    outcome, choices = await ask(client, body)
                last_wait = time.monotonic() - started
            except TimeoutError:
                outcome, choices = "left" if leaves else "timed out", None
            except httpx.HTTPError as error:
                outcome, choices = type(error).__name__, None
            tally.outcomes[outcome] += 1
            if choices and alone:
                tally.compared += 1
                tally.different += choices != alone


async def replies_alone(server, count):
    rng, known = random.Random(0), []
    async with connect(server) as client:
        for _ in range(count):
            body = random_request(rng)
            status, choices = await ask(client, body)
            assert status == 200, (status, body)
            known.append((body, choices))
    return known


async def crowd(server, known, clients, seconds):
    tally, deadline = Tally(), time.monotonic() + seconds
    process, megabytes = psutil.Process(server.process.pid), []
    async with asyncio.TaskGroup() as group:
        for number in range(clients):
            group.create_task(one_client(server, random.Random(number + 1), known, deadline, tally))
        for _ in range(40):
            await asyncio.sleep(seconds / 40)
            megabytes.append(process.memory_info().rss / 1e6)
    async with connect(server) as client:
        end = await settle(client)

    # The first quarter fills the cache and the allocator's pools.
    quarters = [max(megabytes[start : start + 10]) for start in range(0, 40, 10)]
    left_over = {name: end[name] for name in ("active", "queued", "request_memory_used")}
    return [
        (
            f"{clients} clients for {seconds:g} s get no error",
            tally.outcomes.keys() <= {200, "left"},
            ", ".join(f"{name}: {count:,}" for name, count in tally.outcomes.most_common()),
        ),
        (
            "seeded replies equal their replies alone",
            tally.compared > 0 and not tally.different,
            f"{tally.different} of {tally.compared:,} differ",
        ),
        (
            "memory grows under 10% after the second quarter",
            max(quarters[2:]) < 1.1 * quarters[1],
            "peak MB by quarter: " + ", ".join(f"{peak:.0f}" for peak in quarters),
        ),
        ("nothing is left at the end", not any(left_over.values()), json.dumps(left_over)),
        ("the log has no traceback", "Traceback" not in server.log, ""),
    ]


async def fairness(server):
    """Each short request has a new prompt, so that the cache cannot answer it."""
    rng, verdicts = random.Random("fairness"), []
    kinds = {
        "scoring 12 words": lambda: scoring(words(rng, 12)),
        "generating 4 tokens": lambda: {
            "prompt": words(rng, 12),
            "max_tokens": 4,
            "ignore_eos": True,
        },
    }
    async with connect(server) as client:

        async def times(make):
            return [await timed(client, make()) for _ in range(5)]

        alone = {name: statistics.median(await times(make)) for name, make in kinds.items()}
        length = min((await stats(client))["max_context"], 1024)
        prompts = [rng.choices(range(10, 400), k=length) for _ in range(1_000_000 // length)]
        long_job = asyncio.create_task(ask(client, scoring(prompts)))
        while not ((await stats(client))["active"] or long_job.done()):
            await asyncio.sleep(0.05)
        for name, make in kinds.items():
            worst = max(await times(make))
            verdicts.append(
                (
                    f"{name} beside a long job takes at most 5x or 1 s",
                    worst <= max(5 * alone[name], 1) and not long_job.done(),
                    f"alone {alone[name]:.3f} s, worst of 5 beside it {worst:.3f} s",
                )
            )
        long_job.cancel()
        await settle(client)
    return verdicts


async def refusals(server):
    text = "the calm sea " * (30_000_000 // 13)
    cases = {
        "30 MB prompt": ({"prompt": text}, 400),
        "30 MB message": ({"messages": [{"role": "user", "content": text}]}, 400),
        "10 million ids": ({"prompt": [7] * 10_000_000}, 400),
        "a million prompts": ({"prompt": ["a"] * 1_000_000}, 400),
        "too many entries": ({"prompt": "a", "n": 1_000_000, "max_tokens": 100}, 400),
        "30 MB grammar": ({"prompt": "a", "grammar": text}, 400),
        "30 MB sampler": ({"prompt": "a", "sampler_wasm": "A" * 30_000_000}, 400),
        "90 MB body": ({"prompt": text * 3}, 413),
    }
    async with connect(server) as client:
        seconds = {name: await timed(client, *case) for name, case in cases.items()}
    slowest = max(seconds, key=seconds.get)
    figure = f"slowest of {len(cases)}: {slowest}, {seconds[slowest]:.2f} s"
    return [("input past a limit is refused within 2 s", seconds[slowest] <= 2, figure)]


def report(verdicts):
    passed = True
    for claim, holds, figures in verdicts:
        print("pass" if holds else "FAIL", claim, f"({figures})" if figures else "", flush=True)
        passed &= holds
    return passed


def run_crowd(given):
    env = {"LOGITD_THREADS": given.threads, "LOGITD_CACHE_MEMORY": given.cache_memory}
    # The crowd gets a fresh process, so no reply that it is compared with is still cached.
    with server_process(given.model, env=env) as server:
        known = asyncio.run(replies_alone(server, given.known))
        passed = report(asyncio.run(fairness(server)))
        passed &= report(asyncio.run(refusals(server)))
    with server_process(given.model, env=env) as server:
        return report(asyncio.run(crowd(server, known, given.clients, given.seconds))) and passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="`crowd`, `pressure`, or one of its inputs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--known", type=int, default=100, help="requests to answer alone first")
    parser.add_argument("--cache-memory", default="256MB", help="small, so that it evicts")
    parser.add_argument("--threads", default="", help="by default, one a core")
    given = parser.parse_args()
    parts = set(given.parts or ("crowd", "pressure"))
    known = {"crowd", "pressure", "all_at_once", "commands"}
    if unknown := parts - known - {case.__name__ for case in pressure.CASES}:
        parser.error(f"no part {min(unknown)}")
    passed = run_crowd(given) if "crowd" in parts else True
    if parts := parts - {"crowd"}:
        with tempfile.TemporaryDirectory() as folder:
            only = () if "pressure" in parts else parts
            passed &= report(pressure.verdicts(Path(folder), given.threads, only))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
