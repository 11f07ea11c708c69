"""A comparison's figures as text, for the terminal and the report alike."""

from logitd._interface.service import Json

HEADINGS = ("size", "mean KL", "±", "median", "p99", "max", "perplexity", "ratio", "same top")

_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"), (1, "B"))


def rows(figures: Json) -> list[list[str]]:
    """A cell under each heading, and then the model's name. The reference comes first."""
    size, perplexity = figures["reference_bytes"], figures["reference_perplexity"]
    table = [[size_text(size), *[""] * 5, _fixed(perplexity, 3), "", "", figures["reference"]]]
    for each in figures["candidates"]:
        kl, agreement = each["kl"], each["top_agreement"]
        table.append(
            [
                size_text(each["bytes"]),
                kl_text(kl["mean"]),
                kl_text(kl["stderr"], 2),
                *(kl_text(kl[name]) for name in ("median", "p99", "max")),
                _fixed(each["perplexity"], 3),
                _fixed(each["perplexity_ratio"], 4),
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


def _fixed(value: float | None, decimals: int) -> str:
    if value is None:
        return "-"
    return f"{value:.{decimals}f}" if value < 1e6 else f"{value:.3e}"
