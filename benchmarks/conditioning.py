"""What the model's true odds cost beside a mask's."""

import calendar
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import inputs
from benchmarks.harness import Row, Setup, in_turn, seconds

DAYS = ("first", "second", "third", "fourth", "tenth", "twelfth", "twentieth", "last")
LANGUAGES = {
    "90 numbers": {"regex": r" 19[1-9]\d\."},
    "96 phrases": {
        "structured_outputs": {
            "choice": [
                f" the {day} of {month}" for day in DAYS for month in calendar.month_name[1:]
            ]
        }
    },
}


def particles(setup: Setup) -> Iterator[Row]:
    ending = inputs.tokenizer(setup.model).encode("\nWhen did that happen? It was").tolist()
    with setup.load(draft=False) as lm:

        def trial(first: int, body: dict[str, Any]) -> Callable[[int], float]:
            body = body | {"n": 10**6, "aggregate": True, "seed": 1}
            lm.complete(prompt="Compile it.", **body)

            def run(number: int) -> float:
                # A first token of its own keeps each prompt cold.
                prompt = [first + number, *inputs.passage(setup, number, 22), *ending]
                return seconds(lambda: lm.complete(prompt=prompt, **body))

            return run

        for index, (name, language) in enumerate(LANGUAGES.items()):
            trials = {
                "particles": trial(1000 + 200 * index, language | {"particles": 10**6}),
                "mask": trial(1100 + 200 * index, language),
            }
            times = in_turn(setup.rounds, trials)
            name = f"a million particles, {name}"
            yield Row(name, times["particles"], "s", "masked draws", times["mask"], at_most=2)
