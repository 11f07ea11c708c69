"""python -m benchmarks.orderings --data FOLDER: what asking a choice in every order is worth.

It times nothing, and prints the table again as it goes, so a run that is cut short has figures.
"""

import argparse
import math
from collections import Counter
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Setup
from logitd._entrypoints.python.options import make_options
from logitd._interface.options import DEFAULT_MODEL
from logitd._interface.service import Json, Route, Service
from logitd._opening import open_service

INSTRUCTIONS = "Which is the better way to do this?"
HEADER = (
    "| `orderings` | accuracy | log loss | answers that change with the order | coverage "
    "| tokens computed an item |\n" + "| --- " * 6 + "|"
)
ROW = "{right:.1%} | {loss:.3f} | {changed:.1%} | {coverage:.2f} | {tokens:.0f}"


def ask(service: Service, goal: str, ways: list[str], orderings: int | None) -> tuple[Json, int]:
    """The answer, and the tokens that were computed for it."""
    choices = [{"value": way} for way in ways]
    question = {"type": "choice", "instructions": INSTRUCTIONS, "choices": choices}
    body = {"input": goal, "questions": [question], "orderings": orderings}
    before = service.stats()["tokens_computed"]
    (answer,) = service.submit(Route.DECISIONS, body).result()["answers"]
    return answer, service.stats()["tokens_computed"] - before


def measure(service: Service, goal: str, ways: list[str], right: int) -> dict[str, Counter[str]]:
    """With two options the default's prompts are those of the two orders, so none runs twice."""
    figures, computed = {}, 0
    for name, orderings in ("1", 1), ("default", None):
        answer, tokens = ask(service, goal, ways, orderings)
        computed += tokens
        figures[name] = answer, orderings, computed
    return {
        name: Counter(
            right=answer["choice"] == ways[right],
            loss=-math.log(answer["probabilities"][right]["probability"]),
            changed=answer["choice"] != ask(service, goal, ways[::-1], orderings)[0]["choice"],
            coverage=answer["coverage"],
            tokens=tokens,
        )
        for name, (answer, orderings, tokens) in figures.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.orderings")
    parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--items", type=int, default=200, help="from the start of PIQA")
    arguments = parser.parse_args()
    setup = Setup(arguments.model, arguments.threads, arguments.data, Path(), rounds=1)
    items = inputs.piqa(setup)[: arguments.items]
    options = make_options(setup.model, backend="cpu", threads=setup.threads, cache_memory="600MB")
    totals: dict[str, Counter[str]] = {"1": Counter(), "default": Counter()}
    with open_service(options) as service:
        for done, (context, endings, right) in enumerate(items, 1):
            goal = context.removeprefix("Question: ").removesuffix("\nAnswer:")
            for name, figures in measure(
                service, goal, [e.strip() for e in endings], right
            ).items():
                totals[name].update(figures)
            if done % 10 == 0 or done == len(items):
                print(f"\n{setup.model}, {done} of {len(items)} items\n\n{HEADER}")
                for name, total in totals.items():
                    mean = {figure: value / done for figure, value in total.items()}
                    print(f"| {name} | {ROW.format_map(mean)} |", flush=True)


if __name__ == "__main__":
    main()
