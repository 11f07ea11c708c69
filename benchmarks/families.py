"""A real mixture of experts, and hybrids at real shapes, whatever `--model` is."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import decoding, files, scoring
from benchmarks.harness import Row, Setup, apart
from logitd._models.loading.checkpoint import Checkpoint
from tests.support.reference import GRANITE

EXPERTS, HYBRID = "Granite 3.1 1B-A400M", "random Qwen3.5-0.8B"
QWEN3_5_0_8B = {
    "model_type": "qwen3_5_text",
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
# granite-4.0-h-1b, with 10 of its 40 layers.
GRANITE_4_H_1B = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100_352,
    "hidden_size": 1536,
    "shared_intermediate_size": 4096,
    "num_local_experts": 0,
    "num_hidden_layers": 10,
    "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "attention_multiplier": 1 / 128,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
# Qwen3.8-Flash-Next, with 4 of its 48 layers, 32 of its 512 experts, a thousandth of its table of
# n-grams and a fifth of its vocabulary.
QWEN4_FLASH = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 49_152,
    "hidden_size": 2560,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "num_experts": 32,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 20_000,
    "split_ngram_parts": 128,
    "eos_token_id": 0,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 262_144,
}


def _write_random(folder: Path, settings: dict[str, Any], tokenizer_from: str) -> None:
    """The tokenizer uses a part of the vocabulary, but the head computes all of it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings)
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


def _with_random(setup: Setup, name: str, settings: dict[str, Any]) -> Setup:
    folder = setup.scratch / f"{name}-random"
    if not (folder / "tokenizer.json").exists():
        apart(_write_random, folder, settings, setup.model)
    return replace(setup, model=str(folder))


def with_hybrid(setup: Setup) -> Setup:
    return _with_random(setup, "qwen3.5-0.8b", QWEN3_5_0_8B)


def _newer(setup: Setup, name: str, settings: dict[str, Any]) -> Iterator[Row]:
    setup = _with_random(setup, name, settings)
    speed = scoring.against_transformers(setup, 1024, setup.rounds, 1.5, tolerance=2e-3)
    for row in speed, scoring.tokens_of_choices(setup, 1.25):
        yield row._replace(workload=f"random {name}: {row.workload}")


def mamba(setup: Setup) -> Iterator[Row]:
    return _newer(setup, "Granite-4-H", GRANITE_4_H_1B)


def qwen4(setup: Setup) -> Iterator[Row]:
    return _newer(setup, "Qwen4", QWEN4_FLASH)


def hybrid(setup: Setup) -> Iterator[Row]:
    return _rows(with_hybrid(setup), HYBRID, windows=3)


def decode(setup: Setup) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import convert_any

    granite = replace(setup, model=GRANITE)
    for model, name, flags in (granite, EXPERTS, []), (with_hybrid(setup), HYBRID, ["--no-mtp"]):
        file = convert_any(model, *flags)
        targets = {"float32": 1}
        yield from decoding.against_file(model, file, f"{name}: decode", "llama.cpp BF16", targets)
