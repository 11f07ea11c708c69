"""Scored texts as a notebook shows them. Styles are inline, so none reaches the other cells."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from logitd._protocol.replies import ReplyWarning
from logitd._reports.html import token
from logitd._reports.passages import surprisals
from logitd._scoring.scored import ScoredTexts

_MOST_TEXTS = 20
_MOST_CHARACTERS = 6000
_PASSAGE = (
    "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.7;text-align:start;"
    "unicode-bidi:plaintext"
)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def figures(scored: ScoredTexts, number: int) -> str:
    logprobs = scored.logprobs[slice(*scored.bounds[number : number + 2])]
    return f"{count(len(logprobs), 'token')}, logprob {math.fsum(logprobs):,.2f}"


def html(scored: ScoredTexts, numbers: Sequence[int], warnings: Sequence[ReplyWarning]) -> str:
    """The first texts, and of a long one its start, with each token shaded by its surprisal."""
    listed = numbers[:_MOST_TEXTS]
    parts = [part for n in listed for part in _text(scored, n, _MOST_CHARACTERS // len(listed))]
    if not listed:
        parts.append(_note("No texts."))
    elif len(listed) < len(numbers):
        parts.append(_note(f"{len(listed)} of {len(numbers):,} texts. A slice shows others."))
    parts += [_note(f"Warning: {warning.message}") for warning in warnings]
    # Jupyter would typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(scored: ScoredTexts, number: int, limit: int) -> Iterator[str]:
    yield f'<div dir="auto" style="{_PASSAGE}">'
    excerpt = scored.excerpt(number, limit)
    for piece, bits in surprisals(excerpt).items():
        yield token(piece, bits, f"{bits:.1f} bits", inline=True)
    rest = excerpt.rest
    yield "…</div>" if rest > 0 else "</div>"
    yield _note(figures(scored, number) + f", {count(rest, 'more character')}" * (rest > 0))


def _note(text: str) -> str:
    return f'<div style="opacity:0.65;font-size:0.85em;margin-bottom:0.6em">{escape(text)}</div>'
