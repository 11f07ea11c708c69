"""The workloads that need each token's whole distribution."""

import statistics
from collections.abc import Callable, Iterator

import logitd
from benchmarks import inputs
from benchmarks.harness import Row, Setup, in_turn, other_process, seconds
from benchmarks.scoring import _agree
from benchmarks.torch_peers import _warm_model

_ROUNDS = 3
_PREFIX_ID = 0
_BATCH = 16


def _cold(setup: Setup, work: Callable[[logitd.LanguageModel], object]) -> float:
    with setup.load() as lm:
        lm.score("Warm up the threads and the buffers. " * 30)
        return seconds(lambda: work(lm))


def measures(setup: Setup, tokens: int = 4096) -> Iterator[Row]:
    text = inputs.tokenizer(setup.model).decode(inputs.passage(setup, 0, tokens))

    def every_table(lm: logitd.LanguageModel) -> None:
        scores = lm.score(text, top_k=5)
        for by in ("document", "word", "token"):
            scores.to_pandas(by)

    import pandas  # noqa: F401 - so that its import is not timed

    taken = in_turn(
        min(setup.rounds, _ROUNDS),
        {
            "score": lambda _: _cold(setup, every_table),
            "perplexity": lambda _: _cold(setup, lambda lm: lm.perplexity(text)),
        },
    )
    name = f"`score` of {tokens:,} tokens, every measure and table"
    yield Row(name, taken["score"], "s", "`perplexity`", taken["perplexity"], at_most=1.1)


def min_k(setup: Setup, count: int = 200, words: int = 32) -> Iterator[Row]:
    lines = (setup.data / "wikitext2-test.txt").read_text(encoding="utf-8").splitlines()
    passages = [" ".join(line.split()[:words]) for line in lines if len(line.split()) >= words]
    passages = passages[:count]
    found: list[float] = []

    def score(lm: logitd.LanguageModel) -> None:
        found[:] = lm.score(passages, prefix_token=_PREFIX_ID).to_pandas()["min_k_plus_plus"]

    import pandas  # noqa: F401 - so that its import is not timed

    ours, theirs = [], []
    with other_process() as process:
        for _ in range(setup.rounds):
            ours.append(_cold(setup, score))
            theirs.append(process.submit(_transformers_min_k, setup, passages).result())
    _agree(found, theirs[0][1], 1e-3, "transformers")
    name = f"Min-K%++ of {count} passages of {words} words"
    against = f"transformers float32, in batches of {_BATCH} sorted by length"
    peer = statistics.median(taken for taken, _ in theirs)
    yield Row(name, statistics.median(ours), "s", against, peer, 1.4)


def _transformers_min_k(setup: Setup, passages: list[str]) -> tuple[float, list[float]]:
    """Sorting leaves little padding, and padding on the right needs no mask."""
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = _warm_model(setup), AutoTokenizer.from_pretrained(setup.model)
    results = [0.0] * len(passages)

    @torch.inference_mode()
    def score() -> None:
        encoded = tokenizer(passages, add_special_tokens=False).input_ids
        order = sorted(range(len(encoded)), key=lambda number: len(encoded[number]))
        for first in range(0, len(order), _BATCH):
            batch = order[first : first + _BATCH]
            rows = [torch.tensor([_PREFIX_ID, *encoded[number]]) for number in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            logits = model(ids[:, :-1], use_cache=False).logits
            # One passage at a time, which keeps the rows in the processor's cache.
            for number, row, own in zip(batch, rows, logits, strict=True):
                logprobs = own[: len(row) - 1].log_softmax(-1)
                weighted = logprobs.exp().mul_(logprobs)
                mean = weighted.sum(-1)
                variance = weighted.mul_(logprobs).sum(-1) - mean**2
                scores = (logprobs.gather(1, row[1:, None])[:, 0] - mean) / variance.sqrt()
                results[number] = scores.sort().values[: max(1, len(scores) // 5)].mean().item()

    return seconds(score), results
