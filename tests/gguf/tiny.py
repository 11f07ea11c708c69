"""Tiny GGUF files, written with the `gguf` package. Making one does not import torch."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import logitd
from tests.support.engine import random_ids
from tests.support.reference import reference_logprobs
from tests.support.tiny import CHAT_TEMPLATE, EOS, SPECIAL_TOKENS

OPTIONS = {"backend": "cpu", "threads": 1, "cache_memory": "8MB"}


def llama_keys(folder):
    config = json.loads((folder / "config.json").read_text())
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    } | byte_level_keys(folder)


def byte_level_keys(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def llama_tensors(folder):
    """Under llama.cpp's names, with the two rows that RoPE turns together side by side."""
    config = json.loads((folder / "config.json").read_text())
    size = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            first, second = np.split(values.reshape(-1, size, values.shape[1]), 2, axis=1)
            values = np.stack([first, second], axis=2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = values
    return tensors


def write_gguf(path, keys, tensors, architecture="llama", **options):
    """A key or tensor that is None is left out. A quantised tensor is its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            is_long = key.endswith("multipliers")
            elements = gguf.GGUFValueType.UINT64 if is_long else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), elements)
    for name, tensor in tensors.items():
        if tensor is not None:
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path, keys=None, tensors=None, **options):
    """The tiny Llama in a folder as a GGUF file, with some keys or tensors replaced."""
    keys, tensors = llama_keys(folder) | (keys or {}), llama_tensors(folder) | (tensors or {})
    return write_gguf(path, keys, tensors, **options)


def logprobs(model, prompt=None, **options):
    prompt = prompt or random_ids(60).tolist()
    with logitd.load(model, **OPTIONS | options) as lm:
        reply = lm.complete(prompt=prompt, add_bos=False, echo=True, max_tokens=0, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def assert_gives_the_numbers_of(original, path, length=60):
    """Those of the checkpoint in a folder, as transformers runs it."""
    ids = random_ids(length).tolist()
    expected = reference_logprobs(original, ids)[range(length - 1), ids[1:]]
    np.testing.assert_allclose(logprobs(path, ids, cache_memory="64MB"), expected, atol=1e-3)


def refusal(model, **options):
    with pytest.raises(logitd.LoadError) as caught:
        logitd.load(model, **OPTIONS | options).close()
    return str(caught.value)
