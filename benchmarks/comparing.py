"""`logitd compare`: its time against the perplexity runs that it replaces, and its memory."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import inputs
from benchmarks.files import Usage, run_python
from benchmarks.harness import Row, Setup, in_turn
from tests.support.tiny import write_llama

TOKENS = 4096


def compare(setup: Setup) -> Iterator[Row]:
    file = setup.scratch / "compared.txt"

    def run(command: str, setup: Setup, *flags: object) -> Usage:
        # A candidate's work does not depend on how far it is from the reference.
        against = ["--against", setup.model] if command == "compare" else []
        return run_python("-m", "logitd", command, file, *against, *setup.flags(), *flags)

    file.write_text(inputs.tokenizer(setup.model).decode(inputs.passage(setup, 0, TOKENS)))
    trials = {
        "compare": lambda _: run("compare", setup).seconds,
        "perplexity": lambda _: 2 * run("perplexity", setup).seconds,
    }
    times = in_turn(min(setup.rounds, 3), trials)
    name = f"compare, {TOKENS:,} tokens"
    yield Row(name, times["compare"], "s", "2 perplexity runs", times["perplexity"], at_most=1.25)

    # Its hidden states would take 200 MB for the longer text. Both texts fill the cache.
    tiny = write_llama(setup.scratch / "one-layer", hidden_size=256, num_hidden_layers=1)
    text, peaks = (setup.data / "wikitext2-test.txt").read_text(encoding="utf-8"), []
    for characters in 35_000, 350_000:
        file.write_text(text[:characters])
        flags = "--cache-memory", "16MB", "--html", setup.scratch / "compared.html"
        peaks.append(run("compare", replace(setup, model=str(tiny)), *flags).peak_mb)
    yield Row("compare, 350 kB, tiny model", peaks[1], "MB", "35 kB", peaks[0], at_most=1.3)
