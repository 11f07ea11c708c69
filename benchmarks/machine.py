"""The limits that the machine sets, and the work that a model needs."""

import math
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import seconds
from logitd import _native
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.tensors import read_safetensors


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()} ({_native.instruction_set()})"


def _best_time(threads: int, work: Callable[[int], object], tries: int = 7) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return min(seconds(lambda: list(pool.map(work, range(threads)))) for _ in range(tries))


def peak_flops(threads: int, rounds: int = 30_000_000, tries: int = 7) -> float:
    taken = _best_time(threads, lambda _: _native.burn(rounds), tries)
    return threads * rounds * _native.burn(1) / taken


def sustained_flops(threads: int) -> float:
    """As long as a workload lasts, and so as exposed to a shared host's other guests."""
    return peak_flops(threads, 500_000_000, tries=1)


def memory_bandwidth(threads: int) -> float:
    """Bytes a second, reading an array far larger than any cache."""
    values = np.ones(1 << 28, np.float32)
    parts = np.array_split(values, threads)
    return values.nbytes / _best_time(threads, lambda index: _native.stream(parts[index]))


class Cost(NamedTuple):
    weight_bytes: int
    linear_flops: int
    """For one token, as is the next."""
    flops_per_position_attended: int


def cost(model: str) -> Cost:
    """Of a model of the Llama family whose embedding is also its head."""
    checkpoint = Checkpoint.resolve(model)
    files, config = checkpoint.weight_files, checkpoint.config
    shapes = [tensor.shape for file in files for tensor in read_safetensors(file)]
    return Cost(
        sum(file.stat().st_size for file in files),
        2 * sum(math.prod(shape) for shape in shapes if len(shape) > 1),
        4 * config["num_hidden_layers"] * config["hidden_size"],
    )
