"""Shows a batch run on a terminal while it goes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from logitd._batch.summary import Display
from logitd._reports.terminal import printable, say, write_json


class Terminal(Display):
    def __init__(self, *, prints_rows: bool) -> None:
        super().__init__()
        self.prints_rows = prints_rows

    def say(self, message: str) -> None:
        say(printable(message))

    def write(self, lines: bytes) -> None:
        if self.prints_rows:
            write_json(lines)

    @contextmanager
    def progress(
        self, unit: str, total: int | None, note: Callable[[], str]
    ) -> Iterator[Callable[[int], None]]:
        """`note` is called, on another thread, for the text at the end of each redrawn line."""
        # Results that scroll past on the terminal are their own progress.
        if not sys.stderr.isatty() or (self.prints_rows and sys.stdout.isatty()):
            yield lambda count: None
            return

        from rich import progress
        from rich.console import Console
        from rich.text import Text

        class Note(progress.ProgressColumn):
            def render(self, task: progress.Task) -> Text:
                return Text(note())

        with progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TextColumn(unit),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            Note(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        ) as bar:
            yield partial(bar.advance, bar.add_task(unit, total=total))
