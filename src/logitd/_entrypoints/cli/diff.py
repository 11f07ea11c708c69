"""`logitd diff`."""

import math
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from logitd._batch.diff.comparison import Diff, compare
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._reports.terminal import print_heading, printable, write_json
from logitd._tables.source import STANDARD_STREAM, InputFile

_LISTED_MISSING = 5


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="Results, as JSONL.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Other results for the same requests.")],
    tolerance: Annotated[
        float,
        typer.Option(min=0, metavar="T", help="The largest change in a logprob that is the same."),
    ] = 0.0,
    flips: Annotated[
        bool, typer.Option("--flips", help="List every changed winner, and nothing else.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare two files of results."""
    if a == b == STANDARD_STREAM:
        raise LoadError("Only one of the two files can be standard input.")
    if not math.isfinite(tolerance):
        raise LoadError("--tolerance must be a finite number.")
    with closing(InputFile(a)) as source_a, closing(InputFile(b)) as source_b:
        comparison = compare(source_a, source_b, tolerance, flips=flips)
    if as_json:
        write_json(wire.dumps({"same": comparison.same} | asdict(comparison)) + b"\n")
    else:
        _print_table(comparison, flips)
    raise typer.Exit(0 if comparison.same else 1)


def _print_table(found: Diff, flips: bool) -> None:
    largest = _change(found.largest_change)
    if found.largest_change_at:
        largest += f" at {_place(found.largest_change_at)}"
    first_token = "none"
    if token := found.first_differing_token:
        first_token = f"{token['a']!r} in A and {token['b']!r} in B, at {_place(token)}"
    rows = {
        "lines matched": f"{found.matched:,}",
        "lines that differ": f"{found.differing:,}",
        "logprobs compared": f"{found.logprobs:,}",
        "mean change": _change(found.mean_change),
        "largest change": largest,
        "changed winners": f"{found.changed_winners:,}",
        "changed top tokens": f"{found.changed_top_tokens:,}",
        "first differing token": first_token,
        "only in A": _missing(found.only_in_a),
        "only in B": _missing(found.only_in_b),
    }
    within = f", within {found.tolerance:g}" if found.tolerance else ""
    print_heading(f"The results are the same{within}." if found.same else "The results differ.")
    for name, value in rows.items():
        print(f"  {name:<23}{printable(value)}")
    if found.differences:
        title = "Changed winners" if flips else "Differences"
        print_heading(f"\n{title} ({len(found.differences):,} of {found.differing:,})")
        for difference in found.differences:
            print(printable(f"  {_place(difference)}, {difference['reason']}"))


def _change(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _place(place: Json) -> str:
    names = {"id": "id", "line": "line", "choice": "choice", "position": "token"}
    return ", ".join(f"{word} {place[key]!r}" for key, word in names.items() if key in place)


def _missing(labels: list[Json]) -> str:
    if not labels:
        return "none"
    listed = ", ".join(map(_place, labels[:_LISTED_MISSING]))
    return f"{len(labels):,}: {listed}{', ...' if len(labels) > _LISTED_MISSING else ''}"
