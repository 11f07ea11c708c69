"""Hard inputs, alone and all at once, under a cap on memory and with a short request beside them.

The model has one layer and a real vocabulary, so that what is measured is everything but the model.
"""

import collections
import json
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.hard_inputs import CASES, MB, QUICK, connect, post, words
from benchmarks.harness import other_process
from logitd._interface.options import DEFAULT_MODEL
from tests.support.server import server_process
from tests.support.tiny import write_llama

CAP = 2000 * MB
SHORT_SECONDS = 2
# About one context, so that requests compete for it.
CACHE = "5MB"


def write_one_layer_model(folder):
    def copy_tokenizer(folder):
        folder.mkdir(exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(DEFAULT_MODEL, name), folder)

    shape = {"vocab_size": 49_152, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    return write_llama(folder, write_tokenizer=copy_tokenizer, **shape)


@contextmanager
def repeating(step, pause):
    """Runs `step` on a thread until the block ends, and yields the list of its results."""
    results, ended = [], threading.Event()

    def run():
        while not ended.wait(pause):
            results.append(step())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield results
        finally:
            ended.set()
        running.result()


def capped(process):
    """Kills the process at the cap, as a container would, and yields its peaks so far."""

    def look():
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if (peak := int(status.split("VmHWM:")[1].split()[0]) * 1024) > CAP:
                process.kill()
            return peak
        return 0

    return repeating(look, 0.02)


def left_over(url):
    """What is still in progress or held, once the server has had a while to notice departures."""
    for _ in range(50):
        with connect(url) as connection:
            connection.request("GET", "/v1/stats")
            stats = json.load(connection.getresponse())
        left = {name: stats[name] for name in ("active", "queued", "request_memory_used")}
        if not any(left.values()):
            return {}
        time.sleep(0.1)
    return left


def serve_cases(model, name, cases, threads):
    rng = random.Random(0)
    env = {"LOGITD_THREADS": threads, "LOGITD_CACHE_MEMORY": CACHE, "LOGITD_CLIENT_TIMEOUT": "5"}
    # Short requests are timed in another process, where making the large ones cannot delay them.
    with server_process(model, "--no-access-log", env=env) as server, other_process() as timer:

        def short():
            return timer.submit(
                post, server.url, {"prompt": words(rng, 12), "max_tokens": 4}
            ).result()

        short()
        with (
            capped(server.process) as peaks,
            repeating(short, 0.05) as shorts,
            ThreadPoolExecutor(len(cases)) as pool,
        ):
            outcomes = [one for some in pool.map(lambda c: c(server.url), cases) for one in some]
            time.sleep(0.2)
        left = left_over(server.url) if server.process.poll() is None else "killed"
        faults = "Traceback" in server.log

    worst = max(one.seconds for one in shorts)
    slowest = max(one.seconds for one in outcomes)
    in_time = len(cases) > 1 or slowest <= QUICK.get(cases[0], slowest)
    answered = {one.status for one in shorts} == {200} and worst <= SHORT_SECONDS
    unclear = next((one for one in outcomes if not one.is_clear), None)
    counts = collections.Counter(one.status for one in outcomes).items()
    figures = [
        ", ".join(f"{count} x {status}" for status, count in counts) + f" in {slowest:.1f} s",
        f"peak {max(peaks) / MB:.0f} MB",
        f"short request at worst {worst:.2f} s",
        *(f"{fault}" for fault in (unclear, left, faults and "a traceback") if fault),
    ]
    holds = answered and in_time and max(peaks) <= CAP and not (unclear or left or faults)
    return name, holds, "; ".join(figures)


def run_command(name, arguments, seconds=None):
    """With `seconds`, it need not finish: its memory is watched for that long."""
    process = subprocess.Popen(
        [sys.executable, "-m", "logitd", *map(str, arguments)], stderr=subprocess.DEVNULL
    )
    with capped(process) as peaks:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        status = process.poll()
        process.kill()
    process.wait()
    ended = "still running" if status is None else f"status {status}"
    return name, not status and max(peaks) <= CAP, f"{ended}; peak {max(peaks) / MB:.0f} MB"


def verdicts(folder, threads, only=()):
    model = write_one_layer_model(folder / "model")
    runs = {case.__name__: [case] for case in CASES} | {"all_at_once": CASES}
    for name, cases in runs.items():
        if not only or name in only:
            yield serve_cases(model, name.replace("_", " "), cases, threads)
    if only and "commands" not in only:
        return

    flags = ("--model", model, "--cache-memory", CACHE)
    body = {"n": 8, "max_tokens": 100, "logprobs": 500, "ignore_eos": True}
    lines = [json.dumps({"completion": body | {"prompt": f"{n}:"}}) for n in range(40)]
    (requests := folder / "requests.jsonl").write_text("\n".join(lines))
    arguments = ("replay", requests, "-o", folder / "results.jsonl", *flags)
    yield run_command("a replay of wide lines", arguments)
    (text := folder / "text.txt").write_text(words(random.Random(0), 260_000)[:1_200_000])
    arguments = ("perplexity", text, "--stride", 1, *flags)
    yield run_command("perplexity with a stride of 1", arguments, seconds=20)
