"""The page that `logitd perplexity --html` writes: one file, with nothing fetched."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from logitd._arrays import Ids
from logitd._service.base import PassageScores
from logitd._service.perplexity import Tally

ALTERNATIVES = 5
"""How many of the likeliest tokens the report wants at each place."""

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Perplexity</title>
<style>pre { white-space: pre-wrap }</style>
"""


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
    with path.open("w", encoding="utf-8", errors="replace") as page:
        page.write(f"{_HEAD}<h1>{escape(model)}</h1>\n{_figures(total)}")
        for document in documents:
            page.write(f"<h2>{escape(document.name)}</h2>\n{_figures(document.tally)}<pre>")
            page.writelines(_spans(document))
            page.write("</pre>\n")


def _figures(tally: Tally) -> str:
    return f"<p>{', '.join(f'{name} {value}' for name, value in tally.figures().items())}</p>\n"


def _spans(document: ScoredDocument) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token, logprob in zip(document.ids.tolist(), document.scores.logprobs, strict=True):
        text = escape(decoder.decode(document.spellings[token]))
        shade = f"rgb(255 120 0 / {min(-logprob / 16, 0.7):.2f})"
        yield f'<span style="background: {shade}" title="{logprob:.3f}">{text}</span>'
