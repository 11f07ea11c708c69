"""What examples and calibration are worth on BANKING77. See docs/classify.md.

python -m benchmarks.labelling --data FOLDER [--model MODEL]
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import logitd
from logitd._interface.options import DEFAULT_MODEL

PROMPT = "Message: {text}\nTopic:"
INTENTS = 10
HEADER = "| | accuracy | calibration error | kept | wrong among those |\n" + "| --- " * 5 + "|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype")
    arguments = parser.parse_args()
    train, test = (pd.read_csv(arguments.data / f"banking77-{n}.csv") for n in ("train", "test"))
    # The rows to calibrate by must be drawn like those that are graded.
    intents = test["category"].drop_duplicates().sample(INTENTS, random_state=0).tolist()
    test = test[test["category"].isin(intents)].sample(frac=1, random_state=0)
    held, graded = test[: len(test) // 2], test[len(test) // 2 :]
    shots = train[train["category"].isin(intents)].groupby("category").sample(random_state=0)
    shown = {"examples": shots.sample(frac=1, random_state=0)}
    fitted = {"calibrate": held}
    promised = fitted | {"max_error": 0.1}
    ways = {
        "plain": {},
        "calibrated": fitted,
        "calibrated, `--max-error 0.1`": promised,
        "ten examples": shown,
        "ten examples, calibrated": shown | fitted,
        "the same, `--max-error 0.1`": shown | promised,
    }
    labels = [intent.replace("_", " ").rstrip("?").lower() for intent in intents]
    print(f"{len(graded)} rows of {', '.join(labels)}\n\n{HEADER}")
    warnings.simplefilter("ignore")
    with logitd.load(arguments.model, dtype=arguments.dtype) as lm:
        for name, more in ways.items():
            how = {"prompt": PROMPT, "gold": "category", "gold_values": intents} | more
            grades = lm.classify(graded, labels, **how).grades or {}
            wrong = grades.get("kept_error", 1 - grades["accuracy"])
            cells = [f"{grades['accuracy']:.1%}", f"{grades['calibration_error']:.3f}"]
            cells += [f"{grades.get('kept', 1):.1%}", "" if wrong is None else f"{wrong:.1%}"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
