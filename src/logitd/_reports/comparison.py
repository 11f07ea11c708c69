"""The page that `logitd compare --html` writes: one file, with no script and nothing fetched."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import takewhile

from logitd._batch.compare.departures import Departure
from logitd._batch.compare.job import FileComparison
from logitd._batch.compare.passes import Findings
from logitd._interface.service import Json
from logitd._reports import figures as table
from logitd._reports import html as markup
from logitd._reports import plots
from logitd._reports.figures import kl_text
from logitd._reports.passages import pieces
from logitd._text.tokenizer.display import OffsetCounter

_TITLE = "Comparison with "
MARK = f"<title>{_TITLE}".encode()

_TERMS = {
    "KL": "How much a model’s probabilities for the next token differ from the reference’s, over "
    "the whole vocabulary (Kullback–Leibler divergence, in nats). 0 is no difference.",
    "mean KL, ±": "The average over all tokens, and its standard error. Lower is closer.",
    "median, p99, max": "Half of the tokens have a KL below the median, and 99 in 100 below p99. "
    "The worst token has max.",
    "perplexity": markup.PERPLEXITY,
    "ratio": "The model’s perplexity over the reference’s. Above 1, it fits the text worse.",
    "same top": "How often both models have the same likeliest next token.",
    "size": "The size of the files that hold the weights.",
}
_PARTS = re.compile(r"(?=[-/:.])|(?<=[-/:.])")


def page(job: FileComparison, warnings: Sequence[Json]) -> Iterator[str]:
    figures, run, unlisted = job.figures, job.passes, job.failed - len(job.failures)
    failed = [*job.failures, *[(f"{unlisted:,} more", "see -o")][:unlisted]]
    yield markup.opening(_TITLE + figures["reference"], "_reports/comparison.css")
    yield '<header>\n<h1>Comparison</h1>\n<p class="faint lead">'
    yield f"How far each model departs from <b>{markup.isolated(figures['reference'])}</b>, "
    yield f"the reference, over {figures['tokens']:,} tokens.</p>\n"
    yield from markup.problems(failed, warnings)
    yield "</header>\n<main>\n"
    labels = short_names([each["model"] for each in figures["candidates"]])
    yield from _table(figures, labels)
    yield markup.glossary(_TERMS)
    points = [
        _point(number, label, findings)
        for number, (label, findings) in enumerate(zip(labels, run.findings, strict=True), 1)
        if findings.spread
    ]
    if points:
        yield '<h2>KL against size</h2>\n<figure class="card">\n'
        yield plots.kl_against_size(points, figures["reference_bytes"])
        yield "<figcaption>Lower and further left is better. A bar spans two standard errors each "
        yield 'way.</figcaption></figure>\n<h2>The spread of KL</h2>\n<figure class="card">\n'
        yield plots.spread_of_kl(points)
        yield "<figcaption>A box holds the middle half of the tokens, around the median. Its line "
        yield "runs from 1% to 99%, and the dot is the largest.</figcaption></figure>\n"
    for number, findings in enumerate(run.findings, 1):
        yield f'<section id="candidate-{number}">\n<h2>{_badge(number)}'
        yield f"{markup.isolated(findings.figures['model'])}</h2>\n"
        yield from _departures(findings.departures, run.models.vocabulary)
        yield "</section>\n"
    yield "</main>\n"


def short_names(names: Sequence[str]) -> list[str]:
    """Without the start and the end that all share, such as a folder and an extension."""
    parts = [_PARTS.split(name.rstrip("/")) for name in names]
    start, end = _shared(parts), _shared(map(reversed, parts))
    short = ["".join(each[start : len(each) - end]) for each in parts]
    return short if all(short) else [name.rstrip("/").rpartition("/")[2] for name in names]


def _shared(names: Iterable[Iterable[str]]) -> int:
    columns = zip(*names, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def _badge(number: int) -> str:
    return f'<span class="badge">{number}</span>'


def _point(number: int, label: str, findings: Findings) -> plots.Point:
    size, kl = findings.figures["bytes"], findings.figures["kl"]
    return plots.Point(number, label, size, kl["mean"], kl["stderr"] or 0, findings.spread)


def _table(figures: Json, labels: Sequence[str]) -> Iterator[str]:
    yield '<table class="figures"><thead><tr><th>model'
    yield from (f'<th class="number">{heading}' for heading in table.HEADINGS)
    yield "<tbody>\n"
    names = [
        f'{_badge(n)}<a href="#candidate-{n}">{markup.isolated(label)}</a>'
        for n, label in enumerate(labels, 1)
    ]
    for name, (*cells, _) in zip(["reference", *names], table.rows(figures), strict=True):
        yield f'\n<tr><th scope="row">{name}'
        for heading, cell in zip(table.HEADINGS, cells, strict=True):
            yield f'<td class="number" data-heading="{heading}">{cell}</td>'
    yield "</table>\n"


def _departures(departures: Sequence[Departure], vocabulary: list[bytes]) -> Iterator[str]:
    if not departures:
        yield '<p class="faint">No token has a KL above 0.</p>\n'
        return
    largest = float(departures[0].kl.max())
    yield '<p class="legend">KL'
    for nats in largest / 30, largest / 10, largest / 3, largest:
        yield f'<span class="token" style="--bits:{_shade(nats, largest):.2f}">'
        yield f"{kl_text(nats, 2)}</span>"
    yield "<span>Where it departs most. Point at a token to see both models.</span></p>\n"
    for departure in departures:
        yield from _DepartureView(departure, vocabulary).html(largest)


def _shade(nats: float, largest: float) -> float:
    return markup.DEEPEST_BITS * math.sqrt(min(nats / largest, 1))


class _DepartureView:
    def __init__(self, departure: Departure, vocabulary: list[bytes]) -> None:
        self._departure = departure
        self._vocabulary = vocabulary
        self._models = {"reference": departure.reference, "candidate": departure.candidate}

    def html(self, largest: float) -> Iterator[str]:
        departure, peak = self._departure, self._departure.peak
        spelt = [self._vocabulary[token] for token in departure.ids]
        text, offsets = b"".join(spelt).decode(errors="replace"), map(OffsetCounter().add, spelt)
        yield '<figure class="card departure"><div class="passage" dir="auto">'
        for piece in pieces(text, list(offsets)):
            place = max(piece.tokens, key=departure.kl.__getitem__)
            shade, mark = (
                _shade(departure.kl[place], largest),
                " data-peak" * (peak in piece.tokens),
            )
            yield markup.token(piece, shade, self._popup(place), mark)
        # The caption needs neither a pointer nor an eye for colour.
        yield f"</div>\n<figcaption><b>KL {kl_text(departure.kl[peak])}</b> at "
        yield f"<code>{escape(self._name(departure.ids[peak]))}</code>, token "
        yield f"{departure.start + peak + 1:,} of "
        yield f"{markup.isolated(departure.document)}."
        for model, scores in self._models.items():
            expected = self._name(scores.top_ids[peak, 0])
            yield f" The {model} expected <code>{escape(expected)}</code>"
            yield f" ({escape(markup.percent(scores.top_logprobs[peak, 0]))})."
        yield "</figcaption></figure>\n"

    def _name(self, token: int) -> str:
        return markup.token_name(token, self._vocabulary[token])

    def _popup(self, place: int) -> str:
        """Each model's likeliest token, and what it gave the one that came."""
        token = self._departure.ids[place]
        lines = [f"KL {kl_text(self._departure.kl[place])}"]
        for model, scores in self._models.items():
            top = {scores.top_ids[place, 0]: scores.top_logprobs[place, 0]}
            lines.append(model)
            for other, logprob in (top | {token: scores.logprobs[place]}).items():
                lines.append(
                    markup.odds_line("▸" * bool(other == token), logprob, self._name(other))
                )
        return "\n".join(lines)
