"""Checks that an adapter was made for the base that it is put on."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from logitd._models.gguf.checkpoint import GgufCheckpoint
from logitd._models.loading import hub
from logitd._models.loading.adapter import Adapter, is_embedding
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.source import ModelSource
from logitd._models.tensors import STORAGE, Tensor, can_widen
from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings

# A multimodal model shares its text decoder with these.
_DECODERS = {
    "gemma4unified": "gemma4",
    "lfm2vl": "lfm2",
    "lfm3vl": "lfm3",
    "ministral3": "mistral",
    "mistral3": "mistral",
}
# A GGUF file has one name for several architectures.
_IN_GGUF = {
    "glm4moelite": "deepseekv3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3vl": "qwen3",
    "qwen3vlmoe": "qwen3moe",
}
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
# What a trainer that loads bfloat16 weights as float16 takes from the smallest of them.
_FLOAT16_STEP = 2.0**-24


def check_pair(base: Checkpoint | GgufCheckpoint, adapter: Adapter) -> None:
    """Refuse an adapter of another architecture, or one that changes the embeddings.

    The shapes of its matrices are checked where they are fitted to the layers.
    """
    _check_architecture(base, adapter)
    if adapter.embeddings:
        _check_embeddings(ModelSource(base).tensors(), adapter)


def _check_architecture(base: Checkpoint | GgufCheckpoint, adapter: Adapter) -> None:
    def families(names: list[str]) -> set[str]:
        found = set(map(_family, names))
        return {_IN_GGUF.get(f, f) for f in found} if isinstance(base, GgufCheckpoint) else found

    ours, original = _names(base.config), _original_config(adapter)
    for theirs in _names(original), _class_names(adapter):
        if ours and theirs and not families(ours) & families(theirs):
            adapter.refuse_base(f"its architecture is {theirs[0]}, and {base.name} is {ours[0]}")
    layers, expected = _layers(base.config), _layers(original)
    if layers and expected and layers != expected:
        adapter.refuse_base(f"its base has {expected} layers, and {base.name} has {layers}")


def _original_config(adapter: Adapter) -> dict[str, Any]:
    """The config of the model that it was trained on, if this machine has it."""
    name, named = os.path.expanduser(adapter.base_name), {}
    folder = Path(name) if os.path.isdir(name) else None
    if folder is None and hub.is_hub_id(name):
        folder = hub.cached_folder(name, adapter.config.get("revision") or None)
    with suppress(LoadError, OSError):  # That model is not the one to run.
        named = read_settings(folder / "config.json") if folder else {}
    return named or read_settings(adapter.folder / "config.json")


def _class_names(adapter: Adapter) -> list[str]:
    """The class that PEFT recorded. One from outside transformers may be a mere wrapper."""
    if not isinstance(mapping := adapter.config.get("auto_mapping"), dict):
        return []
    name, library = mapping.get("base_model_class"), mapping.get("parent_library", "transformers.")
    return [str(name)] if name and str(library).startswith("transformers.") else []


def _names(config: Mapping[str, Any]) -> list[str]:
    types = config.get("model_type"), _text_config(config).get("model_type")
    return [str(name) for name in (*types, *(config.get("architectures") or ())) if name]


def _family(name: str) -> str:
    """One spelling for a `model_type` and its classes, such as gpt_neox and GPTNeoXForCausalLM."""
    family = re.sub(r"[\W_]", "", _CLASS_ENDING.sub("", name)).lower().removesuffix("text")
    return _DECODERS.get(family, family)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _layers(config: Mapping[str, Any]) -> Any:
    text = _text_config(config)
    return text.get("num_hidden_layers") or text.get("n_layer")


def _check_embeddings(tensors: Mapping[str, Tensor], adapter: Adapter) -> None:
    """Refuses saved embeddings that differ from the base's, which PEFT would replace."""
    own = {name: tensor for name, tensor in tensors.items() if is_embedding(name)}
    if not own:
        raise LoadError(f"The base of {adapter.name} has no embedding.")
    for name, saved in adapter.embeddings:
        # Tied weights are stored once, under either name.
        kept = own.get(name) or next(iter(own.values()))
        if saved.shape != kept.shape:
            adapter.refuse(
                f"has {saved.name} with the shape {saved.shape}, where the base has {kept.shape}, "
                "and logitd does not implement a grown vocabulary"
            )
        if not _are_equal(saved, kept):
            adapter.refuse(
                f"has {saved.name}, which differs from the base's {kept.format} weights, and "
                "logitd does not replace the embedding or the head"
            )


def _are_equal(saved: Tensor, kept: Tensor) -> bool:
    return (
        saved.format in STORAGE
        and can_widen(kept.format)
        and all(
            np.allclose(a.floats(), b.floats(), rtol=0, atol=_FLOAT16_STEP)
            for a, b in zip(saved.chunks(), kept.chunks(), strict=True)
        )
    )
