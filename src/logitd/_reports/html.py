"""What the pages and notebooks share: their opening, their style, and how they show tokens."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path

from logitd._interface.service import Json
from logitd._reports.passages import Span
from logitd._tables.saving import save

PERPLEXITY = (
    "How surprised the model is by the text, as if it chose among so many equally likely tokens "
    "at each step. Lower fits the text better."
)

_STYLES = ("_entrypoints/http/static/theme.css", "_reports/report.css")
DEEPEST_BITS = 13
"""The surprisal that gets the deepest shade, as in the stylesheet."""

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def opening(title: str, *own_styles: str) -> str:
    files = map(resources.files("logitd").joinpath, (*_STYLES, *own_styles))
    style = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return f"{_HEAD}<title>{escape(title)}</title>\n<style>\n{style}</style>\n"


def save_page(path: Path, parts: Iterable[str]) -> None:
    save(path, (part.encode(errors="replace") for part in parts))


def isolated(text: str) -> str:
    """A user's text as HTML, where its direction cannot reorder what stands beside it."""
    return f"<bdi>{escape(text)}</bdi>"


def glossary(terms: Mapping[str, str]) -> str:
    """A line on what each of a report's figures means."""
    lines = (f"<dt>{term}</dt><dd>{meaning}</dd>" for term, meaning in terms.items())
    return f'<dl class="terms">{"".join(lines)}</dl>\n'


def problems(failed: Sequence[tuple[str, str]], warnings: Sequence[Json]) -> Iterator[str]:
    if failed:
        yield '<div class="error card"><strong>Failed, and left out of these figures</strong><ul>'
        for name, error in failed:
            yield f'<li><b dir="auto">{escape(name)}</b>: {escape(error)}'
        yield "</ul></div>\n"
    yield from (f'<p class="warning card">{escape(each["message"])}</p>\n' for each in warnings)


def token(piece: Span, bits: float, popup: str, attributes: str = "", inline: bool = False) -> str:
    """Shade a piece as deeply as a surprisal of so many bits. `inline` needs no stylesheet."""
    space, text = piece.parts
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    # A browser would read a bare carriage return as a second line break.
    shown = escape(text).replace("\r", "&#13;")
    if inline:
        shade = f"background:rgba(240,138,36,{0.62 * min(bits / DEEPEST_BITS, 1):.2f})"
        attributes, shown = f' style="{shade}" title="{escape(popup)}"', shown.replace("\n", "↵\n")
    else:
        kind = "token breaks" if text.startswith(("\n", "\r\n")) else "token"
        attributes += f' class="{kind}" style="--bits:{bits:.2f}" data-top="{escape(popup)}"'
    return f"{space}<span{attributes}>{shown}</span>"


def odds_line(sign: str, logprob: float, name: str) -> str:
    """A line of a token's popup."""
    return f"{sign:1}{percent(logprob):>8}  {name}"


def percent(logprob: float) -> str:
    value = 100 * math.exp(logprob)
    if value < 0.001:
        return "<0.001%"
    if value > 99.9:
        return ">99.9%"
    return f"{value:.1f}%" if value >= 1 else f"{value:.{2 if value >= 0.1 else 1}g}%"


def token_name(token: int, data: bytes) -> str:
    """A token with its spaces, control characters and partial characters made visible."""
    text = data.decode(errors="backslashreplace").replace(" ", "␣")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or f"token_id:{token}"
