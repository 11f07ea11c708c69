"""Scored texts as a notebook shows them. Styles are inline, so none reaches the other cells."""

import math
import re
from collections.abc import Iterator, Sequence
from html import escape

from logitd._protocol.replies import ReplyWarning
from logitd._scoring.scored import ScoredTexts

_MOST_TEXTS = 20
_MOST_CHARACTERS = 6000
_DEEPEST_BITS = 13
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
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
    for piece, logprob in scored.pieces(number, limit):
        bits = abs(logprob) / math.log(2)
        shade = f"background:rgba(240,138,36,{0.62 * min(bits / _DEEPEST_BITS, 1):.2f})"
        visible = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], piece).replace("\n", "↵\n")
        yield f'<span style="{shade}" title="{bits:.1f} bits">{escape(visible)}</span>'
    rest = len(scored.texts[number]) - limit
    yield "…</div>" if rest > 0 else "</div>"
    yield _note(figures(scored, number) + f", {count(rest, 'more character')}" * (rest > 0))


def _note(text: str) -> str:
    return f'<div style="opacity:0.65;font-size:0.85em;margin-bottom:0.6em">{escape(text)}</div>'
