"""The workloads' inputs, from the folder of public data."""

import json
from functools import cache

from benchmarks.harness import Setup
from logitd._models.loading.locate import load_text, locate
from logitd._text.tokenizer.tokenizer import Tokenizer

SHOTS, QUESTIONS = 5, 16


@cache
def tokenizer(model: str) -> Tokenizer:
    return load_text(locate(model, None), None, False)[0]


@cache
def wikitext(setup: Setup) -> list[int]:
    text = (setup.data / "wikitext2-test.txt").read_text(encoding="utf-8")
    return tokenizer(setup.model).encode(text[:600_000]).tolist()


def passage(setup: Setup, number: int, length: int) -> list[int]:
    return wikitext(setup)[number * length : (number + 1) * length]


def choices(setup: Setup) -> list[tuple[str, list[str]]]:
    """Five-shot BIG-Bench Hard date understanding: each context, and its continuations."""
    examples = json.loads((setup.data / "bbh-date-understanding.json").read_bytes())["examples"]
    parsed = []
    for example in examples[: SHOTS + QUESTIONS]:
        question, _, listed = example["input"].partition("\nOptions:\n")
        options = {line[:3]: line[3:] for line in listed.splitlines()}
        parsed.append((f"Q: {question}\nA:", list(options.values()), options[example["target"]]))
    shots = "".join(f"{question}{answer}\n\n" for question, _, answer in parsed[:SHOTS])
    return [(shots + question, options) for question, options, _ in parsed[SHOTS:]]


def piqa(setup: Setup) -> list[tuple[str, list[str], int]]:
    lines = (setup.data / "piqa-valid.jsonl").read_text(encoding="utf-8").strip().split("\n")
    labels = (setup.data / "piqa-valid-labels.lst").read_text().split()
    return [
        (f"Question: {item['goal']}\nAnswer:", [f" {item['sol1']}", f" {item['sol2']}"], int(label))
        for item, label in zip(map(json.loads, lines), labels, strict=True)
    ]
