"""python -m benchmarks.cuda: the cuda backend against transformers on the same GPU.

The weights are random, and nothing is downloaded. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import logitd
from benchmarks import gpu
from benchmarks.harness import HEADER, Row, in_turn, seconds
from logitd._check.random_model import write_tokenizer
from logitd._check.run import TIMED, TIMED_NAME

SHAPES = {
    TIMED_NAME: TIMED | {"tie_word_embeddings": True},
    "Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
SPEED = "tokens/s"
# Windows and their tokens. Then shots' tokens, questions, their tokens, and options of four tokens.
WINDOWS, CHOICES, DRAWN = (16, 1024), (600, 16, 40, 6), 128
PEER_BATCH = 32
COPIED_BYTES = 1 << 30


def write_random(folder: Path, settings: dict[str, Any], device: str) -> int:
    """Returns the number of weights that a token is multiplied by."""
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_tokenizer(folder / "tokenizer.json", config.vocab_size)
    return sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))


def bandwidth(device: str) -> float:
    """Of a copy, counting the bytes that it reads and those that it writes."""
    source, target = torch.zeros(2, COPIED_BYTES, dtype=torch.uint8, device=device)

    def copy() -> None:
        for _ in range(10):
            target.copy_(source)
        target[0].item()

    return 20 * COPIED_BYTES / min(seconds(copy) for _ in range(3))


def choices_seconds(lm: logitd.LanguageModel, peer: Any) -> dict[str, float]:
    shots, questions, length, options = CHOICES

    def prompts() -> gpu.Prompts:
        (start,), asked = gpu.random_prompts(1, shots), gpu.random_prompts(questions, length)
        return [start + q + option for q in asked for option in gpu.random_prompts(options, 4)]

    def in_batches(given: gpu.Prompts) -> None:
        for first in range(0, len(given), PEER_BATCH):
            gpu.scored_by_peer(peer, given[first : first + PEER_BATCH])

    runs = {"ours": partial(gpu.scored, lm), "peer": in_batches}
    trials = {who: lambda _, run=run: seconds(partial(run, prompts())) for who, run in runs.items()}
    return in_turn(gpu.ROUNDS, trials)


def rows(name: str, folder: Path, weights: int, device: str) -> Iterator[Row]:
    for dtype, peers, size in ("float32", "float32", 2), ("int8", "bfloat16", 1):
        load = transformers.AutoModelForCausalLM.from_pretrained
        peer, against = load(folder, dtype=peers, device_map=device), f"transformers {peers}"
        with logitd.load(folder, backend="cuda", dtype=dtype, draft=False) as lm:
            ours, theirs = partial(gpu.run_ours, lm), partial(gpu.run_peer, peer)
            speeds = [gpu.speed(run, *WINDOWS, 0) for run in (ours, theirs)]
            yield Row(f"{name}: scoring, {dtype}", speeds[0], SPEED, against, speeds[1], 1)
            if dtype == "int8":
                times = choices_seconds(lm, peer)
                yield Row(f"{name}: choices, int8", times["ours"], "s", against, times["peer"], 10)
            speed, limit = gpu.speed(ours, 1, 32, DRAWN), bandwidth(device) / (size * weights)
            yield Row(f"{name}: decoding, {dtype}", speed, SPEED, "the memory limit", limit, 0.6)
        del peer, theirs
        torch.cuda.empty_cache()


def main(device: str = "cuda") -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: each")
    names, missed = parser.parse_args().shape or SHAPES, False
    transformers.logging.disable_progress_bar()
    print(HEADER)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            weights = write_random(Path(folder), SHAPES[name], device)
            for row in rows(name, Path(folder), weights, device):
                print(row, flush=True)
                missed |= row.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
