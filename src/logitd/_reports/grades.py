"""The figures of `classify` as lines of text."""

from collections.abc import Iterator

from logitd._interface.service import Json
from logitd._protocol.validation import shown
from logitd._reports.figures import aligned
from logitd._reports.terminal import printable

_LEFT_OUT = {
    "blank": "with no gold label",
    "unknown": "with a gold label that is not in --labels",
    "failed": "that failed",
}


def grade_lines(figures: Json) -> list[str]:
    lines = list(_of_model(figures))
    if other := figures.get("against"):
        lines += ["", *_of_model(other), "", _line("paired rows", f"{other['paired']:,}")]
    if other and other["paired"]:
        low, high = (f"{100 * end:+.1f}" for end in other["difference_interval"])
        lines += [
            _line("second less first", f"{100 * other['difference']:+.1f} points"),
            _line("95% interval", f"{low} to {high}"),
            _line("rows gained, lost", f"{other['gained']:,}, {other['lost']:,}"),
            _line("p-value", f"{other['p_value']:.3g}"),
        ]
    return lines


def _line(name: str, value: str) -> str:
    return f"{name:<19}{value}"


def _of_model(figures: Json) -> Iterator[str]:
    if "model" in figures:
        yield _line("model", printable(figures["model"]))
    if fitted := figures.get("calibration"):
        yield _line("temperature", f"{fitted['temperature']:g}")
        if biases := [f"{printable(name)} {bias:+g}" for name, bias in fitted["biases"].items()]:
            yield _line("biases", ", ".join(biases))
        if "threshold" in fitted:
            below = f", below {fitted['threshold']:.4f}" * (fitted["threshold"] <= 1)
            yield _line("rows that abstain", f"{figures['abstained']:,}{below}")
    if "graded" in figures:
        yield _line("graded rows", f"{figures['graded']:,}")
        yield from _grades(figures) if figures["graded"] else ()
        yield from _left_out(figures)


def _grades(figures: Json) -> Iterator[str]:
    yield _line("accuracy", f"{figures['accuracy']:.1%}")
    yield _line("95% interval", "{:.1%} to {:.1%}".format(*figures["accuracy_interval"]))
    if "accuracy_norm" in figures:
        yield _line("accuracy_norm", f"{figures['accuracy_norm']:.1%}")
    yield _line("commonest label", f"{figures['majority_accuracy']:.1%}")
    yield _line("log loss", f"{figures['log_loss']:.4f}")
    yield _line("calibration error", f"{figures['calibration_error']:.4f}")
    if "kept" in figures:
        wrong = f", of which {figures['kept_error']:.1%} are wrong" if figures["kept"] else ""
        yield _line("kept", f"{figures['kept']:.1%}{wrong}")
    if confusion := figures.get("confusion"):
        table = [["gold \\ label", *map(printable, confusion)]]
        for gold, row in confusion.items():
            table.append([printable(gold), *map("{:,}".format, row.values())])
        yield ""
        for name, *cells in aligned(table):
            yield "  ".join([name.lstrip().ljust(len(name)), *cells])


def _left_out(figures: Json) -> Iterator[str]:
    for kind, words in _LEFT_OUT.items():
        if count := figures["left_out"][kind]:
            examples = ", ".join(map(shown, figures["unknown_labels"])) * (kind == "unknown")
            such = f", such as {examples}" if examples else ""
            yield f"Left out: {count:,} row{'s' * (count > 1)} {words}{such}."
    if figures["left_out"]["unknown"] and not figures["graded"]:
        yield "If the gold column has other names for the labels, list them in --gold-values."
