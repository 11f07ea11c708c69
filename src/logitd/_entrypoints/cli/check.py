"""`logitd check`."""

from dataclasses import asdict, astuple
from typing import Annotated, Literal

import typer

from logitd._check import run
from logitd._entrypoints.cli import flags
from logitd._interface.options import Options
from logitd._protocol import wire
from logitd._reports.terminal import print_heading, printable, say, write_json


def check(
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "torch"], typer.Option(help="The backend to check.")
    ] = "auto",
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="cuda:1 for a second GPU.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Check that a backend gives the pinned bits here, and time it."""
    report = run.check(Options(backend=backend, device=device), say)
    if as_json:
        write_json(wire.dumps({"passed": report.passed} | asdict(report)) + b"\n")
    else:
        _print(report)
    raise typer.Exit(0 if report.passed else 1)


def _print(report: run.CheckReport) -> None:
    wrong, count = [each for each in report.results if not each.agrees], len(report.results)
    verdict = f"{len(wrong)} of {count} differ" if wrong else f"all {count} agree"
    print_heading(f"Hashes on {report.backend}: {verdict}.")
    for family, dtype, _, error in map(astuple, wrong):
        print(printable(f"  {family} in {dtype}{f': {error}' if error else ''}"))
    if report.not_run:
        print(f"  It does not run {', '.join(report.not_run)}.")
    print_heading(f"\nTokens a second, in the shape of {run.TIMED_NAME}")
    print(f"  {'':<9}{'prefill':>10}{'decoding':>10}")
    for dtype, prefill, decoding, error in map(astuple, report.speeds):
        print(printable(f"  {dtype:<9}{error or f'{prefill:>10,.0f}{decoding:>10,.1f}'}"))
