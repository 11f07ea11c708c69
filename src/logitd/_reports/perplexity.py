"""The page that `logitd perplexity --html` writes: one file, with no script and nothing fetched."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from logitd._arrays import Ids
from logitd._engine.job import Scores
from logitd._reports import html as markup
from logitd._scoring.windows import Tally

ALTERNATIVES = 5
"""How many of the likeliest tokens the report wants at each place."""

_SURPRISES = 10
_CONTEXT = 8
_FIGURES = {
    "tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "word_perplexity": "per word",
    "bits_per_byte": "bits per byte",
}
_TERMS = {
    "logprob": "The natural log of the text’s probability, summed over its tokens.",
    "perplexity": markup.PERPLEXITY,
    "per word": "The same for words in place of tokens, so it holds across tokenizers.",
    "bits per byte": "The size that the model could compress a byte of the text to.",
}
_LEGEND = "".join(
    f'<span class="token one-in-{odds}">{100 / odds:g}%</span>'
    for odds in (2, 10, 100, 1000, 10000)
)


class ScoredDocument(NamedTuple):
    name: str
    tally: Tally
    ids: Ids
    scores: Scores
    """A row for each of `ids`."""
    spellings: Mapping[int, bytes]
    """The bytes of every id in `ids` and `scores.top_ids`."""


def page(
    model: str,
    total: Tally,
    documents: Sequence[ScoredDocument],
    failed: Sequence[tuple[str, str]],
    warnings: Sequence[str],
) -> Iterator[str]:
    """`documents` leaves out the empty ones, and those `failed`, each a name and its error."""
    yield markup.opening(f"Perplexity under {model}")
    yield f'<header>\n<h1>Perplexity</h1>\n<p class="faint">{escape(model)}</p>\n'
    yield _figures(total)
    yield markup.glossary(_TERMS)
    yield from markup.problems(failed, warnings)
    yield f'<p class="legend">Probability{_LEGEND}'
    yield "<span>Point at a token to see its alternatives.</span></p>\n</header>\n<main>\n"
    for number, document in enumerate(documents):
        yield f"<section>\n<h2>{markup.isolated(document.name)}</h2>\n"
        if len(documents) > 1:
            yield _figures(document.tally)
        yield from _Passage(document, number).html()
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


def _bits(logprob: float) -> float:
    return min(abs(logprob) / math.log(2), 9999)


class _Passage:
    """A document's shaded text, under a table of its greatest surprises."""

    def __init__(self, document: ScoredDocument, number: int) -> None:
        self._ids: list[int] = document.ids.tolist()
        self._scores = document.scores
        self._logprobs: list[float] = document.scores.logprobs.tolist()
        self._names = {
            token: markup.token_name(token, data) for token, data in document.spellings.items()
        }
        self._pieces = [document.spellings[token] for token in self._ids]
        self._clusters = markup.clusters(self._pieces)
        surprises = heapq.nlargest(_SURPRISES, self._clusters, key=self._bits)
        self._anchors = {cluster: f"d{number}-t{cluster.start}" for cluster in surprises}

    def html(self) -> Iterator[str]:
        # The table needs neither a pointer nor an eye for colour.
        yield "<details><summary>The most surprising tokens</summary>\n<table><thead><tr>"
        yield '<th>After<th>Token<th class="number">Bits<th>The model expected<tbody>\n'
        yield from map(self._row, self._anchors)
        yield '</table></details>\n<div class="passage card" dir="auto">'
        yield from map(self._span, self._clusters)
        yield "</div>\n"

    def _text(self, places: range) -> str:
        return b"".join(self._pieces[places.start : places.stop]).decode(errors="replace")

    def _bits(self, places: range) -> float:
        return _bits(sum(self._logprobs[places.start : places.stop]))

    def _row(self, cluster: range) -> str:
        first, place = cluster.start, self._clusters.index(cluster)
        context = "".join(map(self._text, self._clusters[max(place - _CONTEXT, 0) : place]))
        name = self._names[self._ids[first]]
        if len(cluster) > 1:
            text = self._text(cluster)
            # Escapes would take an emoji apart, but what has no visible part needs them.
            is_visible = any(map(str.isprintable, text.strip()))
            name = (
                text.replace(" ", "␣")
                if is_visible
                else markup.token_name(self._ids[first], text.encode())
            )
        expected = self._names[self._scores.top_ids[first, 0]]
        return (
            f'<tr><td class="faint">{markup.isolated(context)}'
            f'<td><a href="#{self._anchors[cluster]}"><code>{escape(name)}</code></a>'
            f'<td class="number">{self._bits(cluster):.1f}'
            f"<td><code>{escape(expected)}</code> "
            f"{escape(markup.percent(self._scores.top_logprobs[first, 0]))}\n"
        )

    def _span(self, cluster: range) -> str:
        anchor = f' id="{self._anchors[cluster]}"' if cluster in self._anchors else ""
        return markup.token(self._text(cluster), self._bits(cluster), self._popup(cluster), anchor)

    def _popup(self, cluster: range) -> str:
        """The alternatives to a cluster's first token, and what each further token adds."""
        first, *further = cluster
        token = self._ids[first]
        top_ids, top_logprobs = self._scores.top_ids[first], self._scores.top_logprobs[first]
        top = dict(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True))
        top[token] = self._logprobs[first]
        lines = [f"{self._bits(cluster):.1f} bits"]
        lines += (self._line("▸" if other == token else " ", other, top[other]) for other in top)
        if further:
            lines[0] += f" in {len(cluster)} tokens"
            lines += (self._line("+", self._ids[place], self._logprobs[place]) for place in further)
        return "\n".join(lines)

    def _line(self, sign: str, token: int, logprob: float) -> str:
        return markup.odds_line(sign, logprob, self._names[token])
