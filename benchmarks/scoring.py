"""The scoring workloads."""

import statistics
import sys
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import inputs, machine, torch_peers
from benchmarks.harness import Row, Setup, apart, other_process, seconds
from logitd._entrypoints.python.options import make_options
from logitd._interface.service import Route
from logitd._opening import open_service


def _agree(ours: list[float], theirs: list[float], tolerance: float, peer: str) -> None:
    """A ratio means nothing unless both did the same work."""
    gap = float(np.abs(np.subtract(ours, theirs)).max())
    print(f"Largest difference from {peer}: {gap:.2g}", file=sys.stderr)
    if not gap <= tolerance:
        raise RuntimeError(f"logitd and {peer} differ by {gap}")


def _echo(
    setup: Setup, prompts: list[list[int]], dtype: str | None = None
) -> tuple[float, list[list[float]]]:
    """On a cold cache."""
    with setup.load(dtype=dtype) as lm:
        lm.complete(prompt="Warm up the threads and the buffers. " * 30, max_tokens=1)
        replies = []
        body = {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
        taken = seconds(lambda: replies.append(lm.complete(**body)))
    return taken, [choice.logprobs.token_logprobs[1:] for choice in replies[0].choices]


def _choice_pairs(setup: Setup) -> list[tuple[str, str]]:
    return [(context, option) for context, options in inputs.choices(setup) for option in options]


def choices(setup: Setup) -> Iterator[Row]:
    pairs = _choice_pairs(setup)
    runs = [apart(torch_peers.harness_loglikelihoods, setup, "logitd", pairs) for _ in range(3)]
    theirs, logprobs = apart(torch_peers.harness_loglikelihoods, setup, "hf", pairs)
    _agree(runs[0][1], logprobs, 2e-3, "lm-evaluation-harness")
    ours = statistics.median(taken for taken, _ in runs)
    yield Row("choices, `logitd lm-eval`", ours, "s", "the harness's `hf`, batch 8", theirs, 22)
    ours = statistics.median(_echo(setup, _choice_prompts(setup))[0] for _ in range(3))
    yield Row("choices, echo of every token", ours, "s", "the harness's `hf`, batch 8", theirs, 22)


def choices_against_one_batch(setup: Setup, target: float) -> Row:
    """`hf` shares nothing between requests, so its time for one batch is scaled up by tokens."""
    pairs, lengths = _choice_pairs(setup), list(map(len, _choice_prompts(setup)))
    ours, found = apart(torch_peers.harness_loglikelihoods, setup, "logitd", pairs)
    taken, logprobs = apart(torch_peers.harness_loglikelihoods, setup, "hf", pairs[:8])
    _agree(found[:8], logprobs, 5e-3, "lm-evaluation-harness")
    theirs = taken * sum(lengths) / sum(lengths[:8])
    against = "the harness's `hf`, scaled up from its first batch of 8"
    return Row("choices, `logitd lm-eval`", ours, "s", against, theirs, target)


def _choice_prompts(setup: Setup) -> list[list[int]]:
    encode = inputs.tokenizer(setup.model).encode
    return [encode(context + option).tolist() for context, option in _choice_pairs(setup)]


def tokens_of_choices(setup: Setup, most: float) -> Row:
    """A recurrent model runs some tokens again, where a path forks with no state kept."""
    prompts = _choice_prompts(setup)
    distinct = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt))}
    body = {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    options = make_options(setup.model, backend="cpu", threads=setup.threads)
    with open_service(options) as service:
        service.submit(Route.COMPLETIONS, body).result()
        computed = service.stats()["tokens_computed"]
    return Row("choices", computed, "tokens", "the distinct tokens", len(distinct), at_most=most)


def choices_llama_cpp(setup: Setup) -> Iterator[Row]:
    from benchmarks import llama_cpp_peer as peer

    prompts = _choice_prompts(setup)
    runs = [(_echo(setup, prompts), apart(peer.score_with_reuse, setup, prompts)) for _ in range(3)]
    ours, theirs = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    _agree([sum(row) for row in runs[0][0][1]], runs[0][1][1], 2, "llama.cpp, in a prompt's sum")
    name = "choices, echo of every token"
    first = apart(peer.echo_call_seconds, setup, "".join(_choice_pairs(setup)[0]))
    yield Row(name, ours, "s", "llama-cpp-python's echo, first prompt of 93 only", first, 2)
    yield Row(name, ours, "s", "llama.cpp F16 with prefix reuse, without that echo's sort", theirs)


def against_transformers(
    setup: Setup,
    length: int,
    count: int,
    target: float | None,
    tolerance: float = 1e-3,
    between: Callable[[], None] = lambda: None,
) -> Row:
    windows = [inputs.passage(setup, number, length + 1) for number in range(count)]
    ours, theirs = [], []
    with other_process() as process:
        for window in windows:
            ours.append(_echo(setup, [window]))
            between()
            theirs.append(process.submit(torch_peers.score_window, setup, window).result())
    _agree(ours[0][1][0], theirs[0][1], tolerance, "transformers")
    speed, peer = (length / statistics.median(run[0] for run in runs) for runs in (ours, theirs))
    name = f"perplexity, windows of {length:,}"
    return Row(name, speed, "tokens/s", "transformers float32", peer, target)


def _perplexity(setup: Setup, length: int, count: int, target: float | None) -> Iterator[Row]:
    peaks: list[tuple[float, float]] = []

    def take_peaks() -> None:
        peaks.append((machine.peak_flops(setup.threads), machine.sustained_flops(setup.threads)))

    yield (row := against_transformers(setup, length, count, target, between=take_peaks))
    cost = machine.cost(setup.model)
    flops = cost.linear_flops + cost.flops_per_position_attended * length / 2
    peak, sustained = (np.median(peaks, axis=0) / flops).tolist()
    share = target and (0.85 if cost.linear_flops > 1e9 else 0.8)
    yield Row(row.workload, row.ours, "tokens/s", "the FMA peak", peak, share)
    yield Row(row.workload, row.ours, "tokens/s", "that loop over two seconds", sustained)


def perplexity(setup: Setup) -> Iterator[Row]:
    return _perplexity(setup, 1024, setup.rounds, 1.5)


def long_perplexity(setup: Setup) -> Iterator[Row]:
    return _perplexity(setup, 8000, 1, None)
