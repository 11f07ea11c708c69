"""The report's plots, as SVG. Across is in percent, so type keeps its size on any screen."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from logitd._batch.compare.passes import SPREAD
from logitd._reports.figures import kl_text, size_text

_MOST_DECADES = 9
_LONGEST_LABEL = 24
# On a phone, where labels are likeliest to meet.
_CHARACTER_PERCENT = 2.2
_GRID = 'stroke="currentColor" stroke-opacity="0.15"'
_INK = "#1f5c99"


class Point(NamedTuple):
    number: int
    label: str
    bytes: int
    mean: float
    stderr: float
    spread: dict[float, float]


class _Decades:
    """A logarithmic axis from 0 to 1. If some values lie below it, its end stands for them."""

    def __init__(self, values: Sequence[float]) -> None:
        powers = [math.log10(value) for value in values if value > 0] or [-1]
        self._high = math.floor(max(powers)) + 1
        self._low = max(math.floor(min(powers)), self._high - _MOST_DECADES)
        self._has_zero = min(values) <= 0
        self._is_cut = min(powers) < self._low
        self._low -= self._has_zero and not self._is_cut

    def place(self, value: float) -> float:
        power = max(math.log10(value), self._low) if value > 0 else self._low
        return min((power - self._low) / (self._high - self._low), 1)

    def ticks(self, most: int) -> Iterator[tuple[float, str]]:
        step = math.ceil((self._high - self._low + 1) / most)
        for power in range(self._low, self._high + 1, step):
            label = f"{10.0**power:g}" if power >= -3 else f"1e{power}"
            if power == self._low and (self._is_cut or self._has_zero):
                label = f"≤{label}" if self._is_cut else "0"
            yield self.place(10.0**power), label


def _size_ticks(largest: int) -> list[float]:
    """Round sizes from 0 to past the largest."""
    unit = 10.0 ** math.floor(math.log10(largest / 4))
    step = next(unit * each for each in (1, 2, 2.5, 5, 10, 20) if 4 * unit * each > 1.05 * largest)
    return [step * count for count in range(math.floor(1.05 * largest / step) + 2)]


def _line(x1: float, y1: float, x2: float, y2: float, style: str = _GRID) -> str:
    return f'<line x1="{x1:.2f}%" y1="{y1:.1f}" x2="{x2:.2f}%" y2="{y2:.1f}" {style}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    place = f'x="{x:.2f}%" y="{y + 4:.1f}" text-anchor="{anchor}"'
    return f"<text {place} {style}>{escape(text)}</text>"


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]


def _isolated(label: str) -> str:
    """SVG has no `<bdi>`. These characters keep Arabic or Hebrew from reordering the figures."""
    return f"\N{FIRST STRONG ISOLATE}{label}\N{POP DIRECTIONAL ISOLATE}"


def _svg(name: str, title: str, height: int, parts: Sequence[str]) -> str:
    opening = f'<svg id="{name}" width="100%" height="{height}" role="img" aria-label="{title}">'
    body = '<g fill="currentColor" font-size="12">'
    return "\n".join([opening, body, *parts, "</g>", "</svg>\n"])


def kl_against_size(points: Sequence[Point], reference_bytes: int) -> str:
    left, right, top, bottom = 14, 92, 30, 290
    axis = _Decades([point.mean for point in points])
    sizes = _size_ticks(max(reference_bytes, *(point.bytes for point in points)))

    def across(size: float) -> float:
        return left + (right - left) * size / sizes[-1]

    def up(nats: float) -> float:
        return bottom - (bottom - top) * axis.place(nats)

    parts = [_text(2, 8, "mean KL, nats", "start")]
    for place, label in axis.ticks(10):
        y = bottom - (bottom - top) * place
        parts += _line(left, y, right, y), _text(left, y, label, "end", 'dx="-6"')
    for size in sizes:
        x = across(size)
        parts += _line(x, top, x, bottom), _text(x, bottom + 20, size_text(size) if size else "0")
    x = across(reference_bytes)
    parts.append(_line(x, top - 10, x, bottom, 'stroke="currentColor" stroke-dasharray="3 4"'))
    parts.append(_text(x, 8, "reference"))

    placed = [(across(point.bytes), up(point.mean), point) for point in points]
    taken = [(x - 3, x + 3, y) for x, y, _ in placed]
    for x, y, point in placed:
        low, high = up(point.mean - 2 * point.stderr), up(point.mean + 2 * point.stderr)
        figures = f"{_isolated(point.label)}: {size_text(point.bytes)}, KL {kl_text(point.mean)}"
        parts += (
            f'<g class="point"><title>{escape(figures)}</title>',
            _line(x, low, x, high, f'stroke="{_INK}" stroke-width="2"'),
            f'<circle cx="{x:.2f}%" cy="{y:.1f}" r="8.5" fill="{_INK}"/>',
            _text(x, y, str(point.number), style='fill="#fff" font-size="11"') + "</g>",
        )
        parts += _beside(x, y, _short(point.label), taken)
    return _svg("kl-against-size", "Mean KL against the size of the weights", bottom + 32, parts)


def _beside(x: float, y: float, label: str, taken: list[tuple[float, float, float]]) -> list[str]:
    """A point's label, on a side that has room. Failing that, its number has to do."""
    width = _CHARACTER_PERCENT * len(label)
    for start, anchor, shift in (x + 3.5, "start", 13), (x - 3.5 - width, "end", -13):
        end = start + width
        is_clear = all(abs(y - at) > 13 or end < a or start > b for a, b, at in taken)
        if is_clear and start > 14 and end < 100:
            taken.append((start, end, y))
            return [_text(x, y, label, anchor, f'dx="{shift}"')]
    return []


def spread_of_kl(points: Sequence[Point]) -> str:
    left, right, pitch = 7, 94, 48
    axis = _Decades([nats for point in points for nats in point.spread.values()])
    bottom = pitch * len(points) + 6
    parts: list[str] = []
    for place, label in axis.ticks(6):
        x = left + (right - left) * place
        parts += _line(x, 0, x, bottom), _text(x, bottom + 12, label)
    for row, point in enumerate(points):
        y = pitch * row + 30
        low, lower, median, upper, high, most = (
            left + (right - left) * axis.place(point.spread[share]) for share in SPREAD
        )
        anchor = "start" if median < 35 else "end" if median > 65 else "middle"
        parts += (
            _text(median, y - 17, f"{point.number} · {_short(point.label)}", anchor),
            '<g class="point">',
            _line(low, y, high, y, f'stroke="{_INK}" stroke-width="2"'),
            _line(lower, y, upper, y, f'stroke="{_INK}" stroke-width="12"'),
            f'<circle cx="{most:.2f}%" cy="{y}" r="3.5" fill="{_INK}"/></g>',
            _line(median, y - 9, median, y + 9, 'stroke="currentColor" stroke-width="2"'),
        )
    return _svg("spread-of-kl", "Quantiles of KL over the tokens", bottom + 24, parts)
