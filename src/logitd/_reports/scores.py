"""What `logitd score` shows on a terminal: the first texts, coloured by surprisal, and a table."""

import math
from bisect import bisect
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from logitd._arrays import Listed
from logitd._batch.rows.chunks import Measured
from logitd._batch.rows.entries import Entry
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._reports.passages import surprisals
from logitd._reports.terminal import printable, say
from logitd._scoring.scored import Excerpt, Unit
from logitd._scoring.totals import Tally
from logitd._tables.cells import as_text

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

SHOWN_CHARACTERS = 400

_SHOWN_TEXTS = 12
_SHOWN_ROWS = 60
_LONGEST_LABEL = 24
_BITS = (2, 5, 10, 15)
# Each sets both colours, so that it reads on a light screen and a dark one.
_SHADES = ("", *(f"color(16) on color({shade})" for shade in (230, 222, 215, 203)))
_COLUMNS: dict[Unit, tuple[str, ...]] = {
    "document": ("tokens", "logprob", "perplexity", "bits_per_byte", "mean_entropy", "min_k"),
    "word": ("word", "tokens", "logprob", "surprisal", "entropy"),
    "token": ("token", "token_id", "logprob", "rank", "entropy", "top_ids"),
    "sequence": ("input_ids", "scored", "logprobs"),
}


class _Shown(NamedTuple):
    label: str
    text: Excerpt | RequestError


class View:
    """Keeps what it will show of a run's chunks, and their total."""

    def __init__(self, by: Unit) -> None:
        self._by = by
        self._texts: list[_Shown] = []
        self._rows: list[Json] = []
        self._all_rows, self._is_cut = 0, False
        self._total = Tally()

    def add(self, rows: list[Entry], measured: Measured) -> None:
        source, columns = measured.source, measured.columns
        self._all_rows += len(source)
        if self._by == "document" and len(source):
            self._total += Tally(*(columns[name].sum().item() for name in Tally.__match_args__))
        if len(self._texts) <= _SHOWN_TEXTS < len(self._texts) + len(rows) and not self._is_cut:
            self._is_cut = True
            say(f"This will show the first {_SHOWN_TEXTS} texts. To keep all, pass -o OUT.")
        for number, entry in enumerate(rows[: _SHOWN_TEXTS - len(self._texts)]):
            name = as_text(entry.row.cells.get("id"))
            if entry.labels:
                name = " ".join([name or str(entry.row.line), *entry.labels.values()])
            label = printable(name or str(len(self._texts) + 1))
            if len(label) > _LONGEST_LABEL:
                label = f"…{label[1 - _LONGEST_LABEL :]}"
            self._texts.append(
                _Shown(label, measured.errors.get(number) or measured.excerpts[number])
            )
            for place in (source == number).nonzero()[0][: _SHOWN_ROWS - len(self._rows)]:
                values = {
                    n: columns[n][place : place + 1].tolist()[0] for n in self._names(columns)
                }
                self._rows.append({"": label} | values)

    def show(self) -> None:
        from rich.console import Console

        console = Console(highlight=False, markup=False, emoji=False)
        is_coloured = console.color_system is not None and not console.no_color
        if self._texts:
            console.print()
            console.print(self._passages())
        if self._rows:
            if is_coloured:
                console.print()
                console.print(_key())
            console.print()
            console.print(self._table())
        if left_out := self._all_rows - len(self._rows):
            console.print(f"… and {left_out:,} more. -o OUT.csv keeps every row and column.")

    def _names(self, columns: Any) -> list[str]:
        return [name for name in _COLUMNS[self._by] if name in columns]

    def _passages(self) -> "Table":
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 2))
        grid.add_column(justify="right", style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for label, excerpt in self._texts:
            if isinstance(excerpt, RequestError):
                grid.add_row(Text(label), Text(f"failed: {printable(excerpt.message)}", "italic"))
                continue
            text = Text()
            for piece, bits in surprisals(excerpt).items():
                space, rest = piece.parts
                shown = printable(rest.replace("\r\n", "\n"), multiline=True)
                text.append(space).append(shown, _SHADES[bisect(_BITS, bits)])
            text.rstrip()
            if excerpt.rest:
                text.append(f" … {excerpt.rest:,} more characters", "dim")
            grid.add_row(Text(label), text)
        return grid

    def _table(self) -> "Table":
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, pad_edge=False)
        for name in self._rows[0]:
            justify: Any = "left" if name in ("word", "token", "top_ids") else "right"
            table.add_column(name, justify=justify, overflow="fold", style="" if name else "dim")
        for row in self._rows:
            table.add_row(*(Text(_cell(name, value)) for name, value in row.items()))
        if self._by == "document" and len(self._texts) > 1:
            total = {"": "all"} | self._total.figures()
            cells = (_cell(name, total.get(name, "")) for name in self._rows[0])
            table.add_row(*cells, style="bold")
        return table


def _key() -> "Text":
    from rich.text import Text

    ranges = [f"{low}-{high}" for low, high in pairwise((0, *_BITS))] + [f"{_BITS[-1]}+"]
    key = Text("Surprisal in bits: ")
    for name, shade in zip(ranges, _SHADES, strict=True):
        key.append(f" {name} ", shade)
    return key


def _cell(name: str, value: Any) -> str:
    if isinstance(value, str):
        shown = printable(value[:40].replace(" ", "␣") if name == "token" else value[:40])
        return shown + "…" * (len(value) > 40)
    if isinstance(value, list | Listed):
        items = value if isinstance(value, list) else value.tolist()
        return " ".join(_cell("token_id", item) for item in items[:8]) + " …" * (len(items) > 8)
    if value is None or math.isnan(value):
        return "-"
    if isinstance(value, int):
        return str(int(value)) if name == "token_id" else f"{value:,}"
    return f"{value:,.2f}" if abs(value) < 1e6 else f"{value:.2e}"
