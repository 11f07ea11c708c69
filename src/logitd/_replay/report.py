"""The page that `logitd perplexity --html` writes: one file, with no script and nothing fetched."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from logitd._arrays import Ids
from logitd._protocol.errors import LoadError
from logitd._service.base import PassageScores
from logitd._service.perplexity import Tally

ALTERNATIVES = 5
"""How many of the likeliest tokens the report wants at each place."""

_SURPRISES = 10
_CONTEXT_TOKENS = 8
_STYLES = ("_http/static/theme.css", "_replay/report.css")
_FIGURES = {
    "tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "word_perplexity": "per word",
    "bits_per_byte": "bits per byte",
}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""
_LEGEND = "".join(
    f'<span class="token one-in-{odds}">{100 / odds:g}%</span>'
    for odds in (2, 10, 100, 1000, 10000)
)


class ScoredDocument(NamedTuple):
    name: str
    tally: Tally
    ids: Ids
    scores: PassageScores
    """A row for each of `ids`."""
    spellings: Mapping[int, bytes]
    """The bytes of every id in `ids` and `scores.top_ids`."""


def write_report(path: Path, model: str, total: Tally, documents: Sequence[ScoredDocument]) -> None:
    """`documents` leaves out those that failed or were empty."""
    try:
        with path.open("w", encoding="utf-8", errors="replace", newline="") as page:
            page.writelines(_page(model, total, documents))
    except OSError as error:
        raise LoadError(f"Cannot write the report to {path}: {error.strerror}.") from None


def _page(model: str, total: Tally, documents: Sequence[ScoredDocument]) -> Iterator[str]:
    package = resources.files("logitd")
    style = "\n".join(package.joinpath(name).read_text(encoding="utf-8") for name in _STYLES)
    yield f"{_HEAD}<title>Perplexity under {escape(model)}</title>\n<style>\n{style}</style>\n"
    yield f'<header>\n<h1>Perplexity</h1>\n<p class="faint">{escape(model)}</p>\n'
    yield _figures(total)
    yield f'<p class="legend">Probability{_LEGEND}'
    yield "<span>Point at a token to see its alternatives.</span></p>\n</header>\n<main>\n"
    for document in documents:
        yield f"<section>\n<h2>{escape(document.name)}</h2>\n"
        if len(documents) > 1:
            yield _figures(document.tally)
        names = {token: _name(token, data) for token, data in document.spellings.items()}
        yield '<div class="passage card" dir="auto">'
        yield from _spans(document, names)
        yield "</div>\n"
        yield from _surprises(document, names)
        yield "</section>\n"
    yield "</main>\n"


def _figures(tally: Tally) -> str:
    figures = tally.figures()
    items = (
        f"<div><dt>{label}</dt><dd>{_figure(figures[name])}</dd></div>"
        for name, label in _FIGURES.items()
    )
    return f"<dl>{''.join(items)}</dl>\n"


def _figure(value: float | None) -> str:
    if value is None:
        return "–"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.3f}" if abs(value) < 1e9 else f"{value:.3e}"


def _percent(logprob: float) -> str:
    value = 100 * math.exp(logprob)
    if value < 0.001:
        return "<0.001%"
    if value > 99.9:
        return ">99.9%"
    return f"{value:.1f}%" if value >= 1 else f"{value:.{2 if value >= 0.1 else 1}g}%"


def _bits(logprob: float) -> float:
    return min(abs(logprob) / math.log(2), 9999)


def _name(token: int, data: bytes) -> str:
    """A token with its spaces, control characters and partial characters made visible."""
    text = data.decode(errors="backslashreplace").replace(" ", "␣")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or f"token_id:{token}"


def _spans(document: ScoredDocument, names: Mapping[int, str]) -> Iterator[str]:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    for token, logprob, top_ids, top_logprobs in zip(document.ids, *document.scores, strict=True):
        top = dict(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True)) | {token: logprob}
        lines = (
            f"{'▸' if other == token else ' '}{_percent(value):>8}  {names[other]}"
            for other, value in top.items()
        )
        alternatives = escape("\n".join(lines))
        text = decode(document.spellings[token])
        kind = "token breaks" if text.startswith("\n") else "token"
        # As in the playground, a word's leading space stays outside the shade.
        space = " " if text.startswith(" ") and text[1:2].strip() else ""
        # A browser would read a bare carriage return as a second line break.
        shown = escape(text.removeprefix(space)).replace("\r", "&#13;").replace("\0", "␀")
        yield (
            f'{space}<span class="{kind}" style="--bits:{_bits(logprob):.2f}" '
            f'data-top="{alternatives}">{shown}</span>'
        )


def _surprises(document: ScoredDocument, names: Mapping[int, str]) -> Iterator[str]:
    """The least likely tokens as a table, which needs neither a pointer nor an eye for colour."""
    ids, (logprobs, top_ids, top_logprobs) = document.ids, document.scores
    yield "<details><summary>The most surprising tokens</summary>\n<table><thead><tr>"
    yield '<th>After<th>Token<th class="number">Probability<th>The model expected<tbody>\n'
    for place in np.argsort(logprobs, kind="stable")[:_SURPRISES].tolist():
        before = ids[max(place - _CONTEXT_TOKENS, 0) : place]
        context = b"".join(document.spellings[token] for token in before).decode(errors="ignore")
        yield (
            f'<tr><td class="faint">{escape(context)}'
            f"<td><code>{escape(names[ids[place]])}</code>"
            f'<td class="number">{escape(_percent(logprobs[place]))}'
            f"<td><code>{escape(names[top_ids[place, 0]])}</code> "
            f"{escape(_percent(top_logprobs[place, 0]))}\n"
        )
    yield "</table></details>\n"
