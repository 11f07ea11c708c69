"""What the HTML reports share: their opening, their style, and how they show tokens."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from itertools import pairwise

PERPLEXITY = (
    "How surprised the model is by the text, as if it chose among so many equally likely tokens "
    "at each step. Lower fits the text better."
)

_STYLES = ("_entrypoints/http/static/theme.css", "_reports/report.css")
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


def isolated(text: str) -> str:
    """A user's text as HTML, where its direction cannot reorder what stands beside it."""
    return f"<bdi>{escape(text)}</bdi>"


def glossary(terms: Mapping[str, str]) -> str:
    """A line on what each of a report's figures means."""
    lines = (f"<dt>{term}</dt><dd>{meaning}</dd>" for term, meaning in terms.items())
    return f'<dl class="terms">{"".join(lines)}</dl>\n'


def problems(failed: Sequence[tuple[str, str]], warnings: Sequence[str]) -> Iterator[str]:
    if failed:
        yield '<div class="error card"><strong>Failed, and left out of these figures</strong><ul>'
        for name, error in failed:
            yield f'<li><b dir="auto">{escape(name)}</b>: {escape(error)}'
        yield "</ul></div>\n"
    yield from (f'<p class="warning card">{escape(message)}</p>\n' for message in warnings)


def token(text: str, bits: float, popup: str, attributes: str = "") -> str:
    """A piece of a passage, as deeply shaded as a surprisal of so many bits."""
    kind = "token breaks" if text.startswith(("\n", "\r\n")) else "token"
    # As in the playground, a word's leading space stays outside the shade.
    space = " " if text.startswith(" ") and text[1:2].strip() else ""
    # A browser would read a bare carriage return as a second line break.
    shown = escape(text.removeprefix(space)).replace("\r", "&#13;").replace("\0", "␀")
    return (
        f'{space}<span{attributes} class="{kind}" style="--bits:{bits:.2f}" '
        f'data-top="{escape(popup)}">{shown}</span>'
    )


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


def clusters(pieces: Sequence[bytes]) -> list[range]:
    """The shortest runs of tokens that split no character, as a reader counts characters."""
    import regex  # type: ignore[import-untyped]  # Late, so that other commands start sooner.

    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, length = [], 0
    offsets = {}
    for place, piece in enumerate(pieces):
        unfinished, _ = decoder.getstate()
        if not unfinished:
            offsets[place] = length
        text.append(decoder.decode(piece))
        length += len(text[-1])
    whole = "".join(text) + decoder.decode(b"", final=True)
    breaks = {grapheme.start() for grapheme in regex.finditer(r"\X", whole)} | {len(whole)}
    starts = [place for place, offset in offsets.items() if offset in breaks]
    return [range(*ends) for ends in pairwise([*starts, len(pieces)])]
