"""Running contenders in turn, and reporting their ratios."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import logitd

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Setup:
    model: str
    threads: int
    data: Path
    scratch: Path
    rounds: int
    gguf: Path | None = None

    def load(self, **options: Any) -> logitd.LanguageModel:
        return logitd.load(self.model, **{"backend": "cpu", "threads": self.threads} | options)

    def flags(self) -> list[str]:
        return ["--model", self.model, "--backend", "cpu", "--threads", str(self.threads)]


class Row(NamedTuple):
    workload: str
    ours: float
    unit: str
    against: str
    theirs: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        """Above 1 is better, unless the target is an `at_most`."""
        faster_is_less = self.unit == "s" and self.at_most is None
        return self.theirs / self.ours if faster_is_less else self.ours / self.theirs

    @property
    def missed(self) -> bool:
        return self.ratio < (self.at_least or 0) or self.ratio > (self.at_most or float("inf"))

    def __str__(self) -> str:
        target = f"≥ {self.at_least}" if self.at_least else ""
        target = f"≤ {self.at_most}" if self.at_most else target
        cells = [
            self.workload,
            f"{_figure(self.ours)} {self.unit}",
            self.against,
            f"{_figure(self.theirs)} {self.unit}",
            f"{self.ratio:.2f}",
            target + " MISSED" * self.missed,
        ]
        return f"| {' | '.join(cells)} |"


HEADER = "| workload | logitd | against | its figure | ratio | target |\n" + "| --- " * 6 + "|"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(rounds: int, trials: Mapping[Key, Callable[[int], float]]) -> dict[Key, float]:
    """The median of each trial. Alternating them spreads the machine's drift over all alike."""
    figures: dict[Key, list[float]] = {name: [] for name in trials}
    for number in range(rounds):
        for name, trial in trials.items():
            figures[name].append(trial(number))
    return {name: statistics.median(values) for name, values in figures.items()}


def at_its_best(peer: str, speeds: Mapping[Any, float]) -> tuple[str, float]:
    """A row's `against` and `theirs`, from a peer's median speed at each of its settings."""
    setting = max(speeds, key=speeds.__getitem__)
    print(f"{peer}:", "; ".join(f"{k}: {_figure(v)}" for k, v in speeds.items()), file=sys.stderr)
    return f"{peer} ({setting})", speeds[setting]


def other_process() -> ProcessPoolExecutor:
    """A peer's threads and memory go with it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function: Callable[..., Result], *arguments: object) -> Result:
    with other_process() as process:
        return process.submit(function, *arguments).result()
