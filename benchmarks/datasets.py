"""Whole jobs on chats, preference pairs and choices, each as one command with its start."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks import inputs, torch_peers
from benchmarks.files import Usage, run_python
from benchmarks.harness import Row, Setup, apart, at_its_best, in_turn, other_process, seconds
from benchmarks.scoring import _agree
from tests.support.tiny import write_llama

Chat = list[dict[str, str]]

_SYSTEM = {"role": "system", "content": "You are a helpful assistant. Answer from what you know."}
_BATCHES = (4, 16)
_ROUNDS = 3


def _texts(setup: Setup) -> Callable[[int], str]:
    """Gives the next passage of WikiText-2, of about so many words."""
    words = iter((setup.data / "wikitext2-test.txt").read_text(encoding="utf-8").split() * 20)
    between = random.Random(0).randint
    return lambda mean: " ".join(next(words) for _ in range(between(mean // 2, mean * 3 // 2)))


def _chats(setup: Setup, count: int) -> Iterator[Chat]:
    text = _texts(setup)
    for number in range(count):
        turns = [("user", 20), ("assistant", 50)] * (1 + number % 2)
        yield [_SYSTEM, *({"role": role, "content": text(words)} for role, words in turns)]


def _written(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def _command(setup: Setup, name: str, source: Path, *flags: object) -> Usage:
    output = ["-o", setup.scratch / "job.parquet", "--overwrite"]
    return run_python("-m", "logitd", name, source, *flags, *output, *setup.flags())


def _column(setup: Setup, name: str) -> list[Any]:
    return list(pq.read_table(setup.scratch / "job.parquet")[name].to_pylist())


def _transformers(setup: Setup, chats: list[Chat], k: int, size: int) -> tuple[float, list[float]]:
    """Batches are sorted by length, and the head runs only where the assistant speaks."""
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = torch_peers._warm_model(setup), AutoTokenizer.from_pretrained(setup.model)
    totals = [0.0] * len(chats)

    def encoded(chat: Chat) -> tuple[list[int], list[int]]:
        def ids(end: int, prompt: bool) -> list[int]:
            found = tokenizer.apply_chat_template(chat[:end], add_generation_prompt=prompt)
            return list(found["input_ids"])

        turns = (n for n, message in enumerate(chat) if message["role"] == "assistant")
        # A line break follows the end of each turn.
        spans = [range(len(ids(n, True)), len(ids(n + 1, False)) - 1) for n in turns]
        return ids(len(chat), False)[:-1], [place for span in spans for place in span]

    @torch.inference_mode()
    def score() -> None:
        rows = sorted(enumerate(map(encoded, chats)), key=lambda row: len(row[1][0]))
        for first in range(0, len(rows), size):
            batch = rows[first : first + size]
            tensors = [torch.tensor(ids) for _, (ids, _) in batch]
            padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
            states = model.model(padded[:, :-1], use_cache=False).last_hidden_state
            for (number, (_, counted)), ids, own in zip(batch, tensors, states, strict=True):
                places = torch.tensor(counted)
                logprobs = model.lm_head(own[places - 1]).log_softmax(-1)
                if k:
                    logprobs.topk(k)
                totals[number] = logprobs.gather(1, ids[places, None]).sum().item()

    return seconds(score), totals


def _against_transformers(
    setup: Setup,
    ours: Callable[[], Usage],
    totals: Callable[[], list[float]],
    chats: list[Chat],
    k: int,
) -> tuple[float, str, float]:
    found: list[float] = []

    def theirs(size: int, _: int) -> float:
        taken, found[:] = process.submit(_transformers, setup, chats, k, size).result()
        return taken

    with other_process() as process:
        trials = {size: partial(theirs, size) for size in _BATCHES}
        taken = in_turn(min(setup.rounds, _ROUNDS), {0: lambda _: ours().seconds, **trials})
    _agree(totals(), found, 0.1, "transformers")
    speeds = {f"batches of {size}": 1 / taken[size] for size in _BATCHES}
    against, speed = at_its_best("transformers float32, without its start", speeds)
    return taken[0], against, 1 / speed


def teacher(setup: Setup, count: int = 200) -> Iterator[Row]:
    chats = list(_chats(setup, count))
    source = _written(setup.scratch / "chats.jsonl", ({"text": chat} for chat in chats))
    ours = partial(
        _command, setup, "score", source, "--by", "sequence", "--top-k", 20, "--dtype", "int16"
    )

    def totals() -> list[float]:
        return [sum(filter(None, row)) for row in _column(setup, "logprobs")]

    taken, against, theirs = _against_transformers(setup, ours, totals, chats, 20)
    yield Row(f"a teacher's top 20 for {count} chats, int16", taken, "s", against, theirs, 2)


def preferences(setup: Setup, count: int = 100) -> Iterator[Row]:
    text, names = _texts(setup), ("chosen", "rejected")
    rows: list[dict[str, Any]] = [
        {"prompt": [_SYSTEM, {"role": "user", "content": text(80)}]} | {n: text(50) for n in names}
        for _ in range(count)
    ]
    source = _written(setup.scratch / "pairs.jsonl", rows)
    flags = "--context", "prompt", "--field", "chosen", "--field", "rejected", "--dtype", "int16"
    chats = [[*r["prompt"], {"role": "assistant", "content": r[n]}] for r in rows for n in names]
    ours, totals = (
        partial(_command, setup, "score", source, *flags),
        partial(_column, setup, "logprob"),
    )
    taken, against, theirs = _against_transformers(setup, ours, totals, chats, 0)
    yield Row(f"{count} preference pairs, int16", taken, "s", against, theirs, 3)


def examples(setup: Setup, count: int = 500) -> Iterator[Row]:
    text, labels = _texts(setup), ["history", "sport", "music"]
    rows = [{"text": text(15), "label": labels[number % 3]} for number in range(count + 10)]
    shots = _written(setup.scratch / "shots.jsonl", rows[:10])
    source = _written(setup.scratch / "texts.jsonl", rows[10:])
    wordings = {"--prompt": "Text: {text}\\nTopic:", "--question": "What is it about?"}
    for flag, wording in wordings.items():
        run = partial(
            _command, setup, "classify", source, "--labels", ",".join(labels), flag, wording
        )
        trials = {
            "plain": lambda _, run=run: run().seconds,
            "shown": lambda _, run=run: run("--examples", shots).seconds,
        }
        taken = in_turn(min(setup.rounds, _ROUNDS), trials)
        name = f"`classify {flag}` of {count} texts after ten examples"
        yield Row(name, taken["shown"], "s", "none", taken["plain"], at_most=1.3)


def chat_scaling(setup: Setup, count: int = 20_000) -> Iterator[Row]:
    model = write_llama(setup.scratch / "tiny-for-chats", max_position_embeddings=2048)
    tiny, usages = replace(setup, model=str(model)), []
    for size in count // 10, count:
        source = _written(setup.scratch / "chats.jsonl", ({"text": c} for c in _chats(setup, size)))
        flags = "--by", "sequence", "--top-k", 20, "--cache-memory", "64MB"
        usages.append(_command(tiny, "score", source, *flags))
    few, many = usages
    name = f"the top 20 for {count:,} chats, tiny model"
    yield Row(name, many.seconds, "s", "a tenth", few.seconds, at_most=11)
    yield Row(name, many.peak_mb, "MB", "a tenth", few.peak_mb, at_most=1.3)


def piqa_choices(setup: Setup) -> Iterator[Row]:
    """The harness's side is its requests alone, without its start or its grading."""
    questions = inputs.piqa(setup)
    rows = (
        {"prompt": prompt, "options": [option[1:] for option in options], "label": label}
        for prompt, options, label in questions
    )
    source = _written(setup.scratch / "piqa.jsonl", rows)
    flags = "--prompt", "{prompt}", "--choices", "options", "--gold", "label"
    ours = _command(setup, "classify", source, *flags).seconds
    pairs = [(prompt, option) for prompt, options, _ in questions for option in options]
    taken, logprobs = apart(torch_peers.harness_loglikelihoods, setup, "logitd", pairs)
    yield Row("PIQA by `classify --choices`", ours, "s", "`lm-eval`", taken, 0.9)
    given = _column(setup, "label_index")
    right = sum(index == label for index, (*_, label) in zip(given, questions, strict=True))
    both = zip(logprobs[::2], logprobs[1::2], questions, strict=True)
    theirs = sum((second > first) == label for first, second, (*_, label) in both)
    yield Row("the same", right, "right", "`lm-eval`", theirs, 1, 1)
