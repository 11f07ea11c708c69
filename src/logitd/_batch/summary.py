"""What a run tells its user while it goes, and the totals that it ends with."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from logitd._batch.work import Outcome
from logitd._interface.service import Json

_SHOWN_OF_A_CODE = 8
_SHOWN_WARNINGS = 64


class Display:
    """Shows nothing, as suits a Python call. The command line overrides each method."""

    def __init__(self) -> None:
        self.warnings: list[Json] = []
        """Each once, and only the first few of a kind: the results have them all."""
        self.prints_rows = False
        """Whether the results of a run with no output file go to standard output."""

    def warn(self, warnings: Iterable[Json]) -> None:
        for warning in warnings:
            if warning not in self.warnings and len(self.warnings) < _SHOWN_WARNINGS:
                alike = sum(shown["code"] == warning["code"] for shown in self.warnings)
                if alike < _SHOWN_OF_A_CODE:
                    self.warnings.append(warning)
                    self.say(f"warning: {warning['message']}")

    def say(self, message: str) -> None:
        """Show a line of text apart from the results."""

    def write(self, lines: bytes) -> None:
        """Take the results of a run that has no output file."""

    @contextmanager
    def progress(
        self, unit: str, total: int | None, note: Callable[[], str]
    ) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts so many more as done."""
        yield lambda count: None


@dataclass
class RunSummary:
    unit: str
    rows: int = 0
    failed: int = 0
    kept: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    seconds: float = 0.0

    def add(self, outcome: Outcome, rows: int) -> None:
        self.rows += rows
        self.failed += outcome.failed
        if outcome.kept:
            self.kept += rows
        else:
            self.prompt_tokens += outcome.prompt_tokens
            self.completion_tokens += outcome.completion_tokens
            self.reused_tokens += outcome.reused_tokens

    def __str__(self) -> str:
        text = f"{self.rows:,} {self.unit}{'' if self.rows == 1 else 's'}"
        if self.kept:
            text += f" ({self.kept:,} kept from before)"
        text += f", {self.failed:,} failed."
        if tokens := self.prompt_tokens + self.completion_tokens:
            text += f" {tokens:,} tokens in {self.seconds:,.1f} s"
            text += f", {tokens / self.seconds:,.0f} tokens a second"
            # The windows of a document do not report what they reuse.
            if self.unit == "line":
                text += f", {self.reused_tokens / max(self.prompt_tokens, 1):.0%} of prompts reused"
            text += "."
        return text
