"""The page that `logitd perplexity --html` writes: one file, with no script and nothing fetched."""

import heapq
from collections.abc import Iterator, Sequence
from html import escape

from logitd._interface.service import Json
from logitd._reports import html as markup
from logitd._reports.passages import Span, surprisals
from logitd._scoring.scored import Excerpt
from logitd._scoring.totals import Tally

MARK = b"<title>Perplexity under "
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


def page(
    model: str,
    total: Tally,
    documents: Sequence[tuple[str, Tally, Excerpt]],
    failed: Sequence[tuple[str, str]],
    warnings: Sequence[Json],
) -> Iterator[str]:
    """`documents` leaves out the empty ones, and those `failed`, each a name and its error."""
    yield markup.opening(f"Perplexity under {model}")
    yield f'<header>\n<h1>Perplexity</h1>\n<p class="faint">{escape(model)}</p>\n'
    yield _figures(total)
    yield markup.glossary(_TERMS)
    yield from markup.problems(failed, warnings)
    yield f'<p class="legend">Probability{_LEGEND}'
    yield "<span>Point at a token to see its alternatives.</span></p>\n</header>\n<main>\n"
    for number, (name, tally, excerpt) in enumerate(documents):
        yield f"<section>\n<h2>{markup.isolated(name)}</h2>\n"
        if len(documents) > 1:
            yield _figures(tally)
        yield from _DocumentView(excerpt, number).html()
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


class _DocumentView:
    """A document's shaded text, under a table of its greatest surprises."""

    def __init__(self, excerpt: Excerpt, number: int) -> None:
        self._scores = excerpt
        self._ids: list[int] = excerpt.ids.tolist()
        self._logprobs: list[float] = excerpt.logprobs.tolist()
        spelt = excerpt.token_bytes.items()
        self._names = {token: markup.token_name(token, data) for token, data in spelt}
        self._bits = surprisals(excerpt)
        self._pieces = [piece for piece in self._bits if piece.tokens]
        surprises = heapq.nlargest(_SURPRISES, self._pieces, key=self._bits.__getitem__)
        self._anchors = {piece: f"d{number}-t{piece.tokens.start}" for piece in surprises}

    def html(self) -> Iterator[str]:
        # The table needs neither a pointer nor an eye for colour.
        yield "<details><summary>The most surprising tokens</summary>\n<table><thead><tr>"
        yield '<th>After<th>Token<th class="number">Bits<th>The model expected<tbody>\n'
        yield from map(self._row, self._anchors)
        yield '</table></details>\n<div class="passage card" dir="auto">'
        for piece in self._pieces:
            anchor = f' id="{self._anchors[piece]}"' if piece in self._anchors else ""
            yield markup.token(piece, self._bits[piece], self._popup(piece), anchor)
        yield "</div>\n"

    def _row(self, piece: Span) -> str:
        first, place = piece.tokens.start, self._pieces.index(piece)
        context = "".join(each.text for each in self._pieces[max(place - _CONTEXT, 0) : place])
        name = self._names[self._ids[first]]
        if len(piece.tokens) > 1:
            # Escapes would take an emoji apart, but what has no visible part needs them.
            name = piece.text.replace(" ", "␣")
            if not any(map(str.isprintable, piece.text.strip())):
                name = markup.token_name(self._ids[first], piece.text.encode())
        expected = self._names[self._scores.top_ids[first, 0]]
        return (
            f'<tr><td class="faint">{markup.isolated(context)}'
            f'<td><a href="#{self._anchors[piece]}"><code>{escape(name)}</code></a>'
            f'<td class="number">{self._bits[piece]:.1f}'
            f"<td><code>{escape(expected)}</code> "
            f"{escape(markup.percent(self._scores.top_logprobs[first, 0]))}\n"
        )

    def _popup(self, piece: Span) -> str:
        """List the alternatives to a piece's first token, and what each further token adds."""
        first, *further = piece.tokens
        token = self._ids[first]
        top_ids, top_logprobs = self._scores.top_ids[first], self._scores.top_logprobs[first]
        top = dict(zip(top_ids.tolist(), top_logprobs.tolist(), strict=True))
        top[token] = self._logprobs[first]
        lines = [f"{self._bits[piece]:.1f} bits"]
        lines += (self._line("▸" if other == token else " ", other, top[other]) for other in top)
        if further:
            lines[0] += f" in {len(piece.tokens)} tokens"
            lines += (self._line("+", self._ids[place], self._logprobs[place]) for place in further)
        return "\n".join(lines)

    def _line(self, sign: str, token: int, logprob: float) -> str:
        return markup.odds_line(sign, logprob, self._names[token])
