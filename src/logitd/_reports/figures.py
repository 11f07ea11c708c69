"""The figures of a run as tables of text. The terminal and the pages share their cells."""

import json
from collections.abc import Sequence

from logitd._batch.rows.perplexity import Perplexities
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._reports.terminal import print_heading, printable, write_json
from logitd._tables.layout import document_name

PERPLEXITY_HEADINGS = {
    "tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "word_perplexity": "per word",
    "bits_per_byte": "bits/byte",
}
HEADINGS = ("size", "mean KL", "±", "median", "p99", "max", "perplexity", "ratio", "same top")

_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"), (1, "B"))


def rows(figures: Json) -> list[list[str]]:
    """A cell under each heading, and then the model's name. The reference comes first."""
    size, perplexity = figures["reference_bytes"], figures["reference_perplexity"]
    table = [[size_text(size), *[""] * 5, number_text(perplexity, 3), "", "", figures["reference"]]]
    for each in figures["candidates"]:
        kl, agreement = each["kl"], each["top_agreement"]
        table.append(
            [
                size_text(each["bytes"]),
                kl_text(kl["mean"]),
                kl_text(kl["stderr"], 2),
                *(kl_text(kl[name]) for name in ("median", "p99", "max")),
                number_text(each["perplexity"], 3),
                number_text(each["perplexity_ratio"], 4),
                "-" if agreement is None else f"{agreement:.1%}",
                each["model"],
            ]
        )
    return table


def size_text(size: float) -> str:
    scale, unit = next((each for each in _UNITS if size >= 0.9995 * each[0]), _UNITS[-1])
    return f"{size / scale:.3g} {unit}"


def kl_text(nats: float | None, digits: int = 3) -> str:
    if not nats:
        return "-" if nats is None else "0"
    return f"{nats:#.{digits}g}".removesuffix(".")


def number_text(value: float | None, decimals: int, huge: str = ".3e") -> str:
    if value is None or isinstance(value, int):
        return "-" if value is None else f"{value:,}"
    return f"{value:.{decimals}f}" if abs(value) < 1e6 else format(value, huge)


def aligned(table: Sequence[Sequence[str]]) -> list[list[str]]:
    """Pad each column's cells on the left, to one width."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [list(map(str.rjust, row, widths)) for row in table]


def print_comparison(figures: Json) -> None:
    table = [[*HEADINGS, "model"], *rows(figures)]
    for number, (*cells, _) in enumerate(aligned(table)):
        line = "  ".join([*cells, printable(table[number][-1])])
        (print if number else print_heading)(line + " (reference)" * (number == 1))
    print(f"KL is in nats a token, over {figures['tokens']:,} tokens.")


def print_perplexities(found: Perplexities, is_listed: bool, *, has_total: bool) -> None:
    def line(cells: Sequence[str], name: str) -> str:
        return " ".join(cell.rjust(11) for cell in cells) + "  " + printable(name)

    def cells(result: Json) -> list[str]:
        return [number_text(result.get(name), 3, ".4e") for name in PERPLEXITY_HEADINGS]

    print_heading(line(list(PERPLEXITY_HEADINGS.values()), "document"))
    for result in map(json.loads, found.lines if is_listed else ()):
        failure = f" failed: {result['error']}" if "error" in result else ""
        print(line(cells(result), document_name(result) + failure))
    if has_total:
        print_heading(line(cells(found.total.figures()), "total"))


def print_perplexities_as_json(found: Perplexities, warnings: list[Json]) -> None:
    about: Json = found.about | ({"warnings": warnings} if warnings else {}) | {"documents": []}
    write_json(wire.dumps(found.total.figures() | about).removesuffix(b"]}"))
    for index, line in enumerate(found.lines):
        write_json(b"," * bool(index) + line)
    write_json(b"]}\n")
