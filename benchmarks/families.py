"""A real mixture of experts, and a hybrid at a real shape, whatever `--model` is."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import decoding, files, scoring
from benchmarks.harness import Row, Setup, apart
from logitd._models.loading.checkpoint import Checkpoint
from tests.support.reference import GRANITE

EXPERTS, HYBRID = "Granite 3.1 1B-A400M", "random Qwen3.5-0.8B"
QWEN3_5_0_8B = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}


def _write_hybrid(folder: Path, tokenizer_from: str) -> None:
    """The tokenizer uses a part of the vocabulary, but the head computes all of it."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3_5TextConfig

    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**QWEN3_5_0_8B)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    file = Checkpoint.resolve(tokenizer_from).folder / "tokenizer.json"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)


def _rows(setup: Setup, name: str, windows: int) -> Iterator[Row]:
    for work in (
        lambda: scoring.against_transformers(setup, 1024, windows, 1.5, tolerance=2e-3),
        lambda: scoring.choices_against_one_batch(setup, 15),
        lambda: files.peak_memory(setup, 2),
    ):
        row = work()
        yield row._replace(workload=f"{name}: {row.workload}")


def experts(setup: Setup) -> Iterator[Row]:
    return _rows(replace(setup, model=GRANITE), EXPERTS, windows=2)


def with_hybrid(setup: Setup) -> Setup:
    folder = setup.scratch / "qwen3.5-0.8b-random"
    if not (folder / "tokenizer.json").exists():
        apart(_write_hybrid, folder, setup.model)
    return replace(setup, model=str(folder))


def hybrid(setup: Setup) -> Iterator[Row]:
    return _rows(with_hybrid(setup), HYBRID, windows=3)


def decode(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import convert_any

    granite = replace(setup, model=GRANITE)
    for model, name, flags in (granite, EXPERTS, []), (with_hybrid(setup), HYBRID, ["--no-mtp"]):
        file = convert_any(model, *flags)
        targets = {"float32": 1}
        yield from decoding.against_file(model, file, f"{name}: decode", "llama.cpp BF16", targets)
