"""Gives a file's keys and tensors the names and values that a faultless converter would write."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from logitd._models.gguf.corrections.vocabulary import written_by_ollama
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.metadata import Metadata
from logitd._models.layers.rope import usual_yarn_amplitude

# Ollama keeps in the same file what text never reaches: towers, projectors and draft layers.
_NOT_FOR_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
# From Ollama's names to llama.cpp's.
_ARCHITECTURE_NAMES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_TENSOR_NAMES = {
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gpt-oss": {
        "attn_out.bias": "attn_output.bias",
        "attn_out.weight": "attn_output.weight",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "qwen35": {"ssm_dt": "ssm_dt.bias"},
    "qwen35moe": {"ssm_dt": "ssm_dt.bias"},
}
# And for a key, the value that says nothing, which is left out of the config.
_KEY_NAMES = {
    "rope.global.freq_base": ("rope.freq_base", 0),
    "rope.local.freq_base": ("rope.freq_base_swa", 10_000),
    "rope.scaling.beta_fast": ("rope.scaling.yarn_beta_fast", 32),
    "rope.scaling.beta_slow": ("rope.scaling.yarn_beta_slow", 1),
    "rope.scaling.mscale_all_dim": ("rope.scaling.yarn_log_multiplier", 0),
    "rope.scaling_beta": ("attention.temperature_scale", 0),
}
_WHERE_ABSENT: dict[str, dict[str, Any]] = {
    "gemma3": {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
}
# Keys that may be absent or wrong, and the tensors whose inputs they count.
_EXPERT_WIDTH = {"expert_feed_forward_length": "ffn_down_exps.weight"}
_FROM_SHAPES = {
    "gpt-oss": _EXPERT_WIDTH,
    "lfm2": {"feed_forward_length": "ffn_down.weight"},
    "qwen35moe": _EXPERT_WIDTH,
    "qwen3moe": _EXPERT_WIDTH,
}

_OLLAMAS_GEMMA3_KEYS = (
    "mm.tokens_per_image",
    "rope.global.freq_base",
    "rope.local.freq_base",
    "vision.block_count",
)
_GEMMA3_TEMPLATE = """\
{%- set system = messages[0].role == 'system' -%}
{{- bos_token -}}
{%- for message in (messages[1:] if system else messages) -%}
  {%- if message.role != loop.cycle('user', 'assistant') -%}
    {{- raise_exception('The user and the assistant must take turns.') -}}
  {%- endif -%}
  {{- '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\\n' -}}
  {{- messages[0].content ~ '\\n\\n' if system and loop.first else '' -}}
  {{- message.content | trim ~ '<end_of_turn>\\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' -}}"""

_MISTRAL_WINDOW = 4096
_MISTRAL_7B = {
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}
_MISTRAL_7B_FIRST_NAME = re.compile(r"mistral[-_ ]7b[-_ ](instruct[-_ ])?v0\.1", re.IGNORECASE)

_log = logging.getLogger("logitd")


class _Draft:
    """A copy to correct. Keys are given without the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.original = file
        self.stated_architecture = stated = file.metadata.text("general.architecture")
        self.architecture = _ARCHITECTURE_NAMES.get(stated, stated)
        self.stated = file.metadata.below(stated)
        self.values = {
            f"{self.architecture}{key[len(stated) :]}" if key.startswith(f"{stated}.") else key: v
            for key, v in file.metadata.values.items()
        } | {"general.architecture": self.architecture}
        self.metadata = Metadata(file.metadata.model, self.values)
        self.keys = self.metadata.below(self.architecture)
        self.tensors = {n: t for n, t in file.tensors.items() if not n.startswith(_NOT_FOR_TEXT)}

    def set(self, key: str, value: Any) -> None:
        self.values[self.keys.prefix + key] = value

    def fill(self, key: str, value: Any) -> None:
        self.values.setdefault(self.keys.prefix + key, value)

    def drop(self, key: str) -> Any:
        return self.values.pop(self.keys.prefix + key, None)

    def in_each_layer(self, name: str) -> list[str]:
        return [each for each in self.tensors if each.split(".", 2)[::2] == ["blk", name]]

    def add_tensor(self, name: str, like: str, **changes: Any) -> None:
        self.tensors[name] = replace(self.tensors[like], name=name, **changes)


def corrected_model(file: GgufFile) -> GgufFile:
    draft = _Draft(file)
    _apply_tables(draft)
    _rope_scaling(draft)
    if correct := _BY_ARCHITECTURE.get(draft.architecture):
        correct(draft)
    return replace(file, metadata=draft.metadata, tensors=draft.tensors)


def _apply_tables(draft: _Draft) -> None:
    for theirs, (usual, neutral) in _KEY_NAMES.items():
        if (value := draft.keys.number(theirs, neutral)) != neutral:
            draft.fill(usual, value)
    for key, value in _WHERE_ABSENT.get(draft.architecture, {}).items():
        draft.fill(key, value)
    for theirs, usual in _TENSOR_NAMES.get(draft.architecture, {}).items():
        for name in draft.in_each_layer(theirs):
            if (new := name.removesuffix(theirs) + usual) not in draft.tensors:
                draft.add_tensor(new, name)
                del draft.tensors[name]
    for key, name in _FROM_SHAPES.get(draft.architecture, {}).items():
        if tensor := draft.tensors.get(f"blk.0.{name}"):
            draft.set(key, tensor.shape[-1])


def _rope_scaling(draft: _Draft) -> None:
    scaling = draft.keys.below("rope.scaling")
    kind = scaling.text("type", "none")
    if kind in ("", "default"):  # Ollama copies the config's type, even an absent one.
        draft.set("rope.scaling.type", "none")
    if kind != "yarn" or "yarn_attn_factor" not in scaling:
        return
    # The converter puts `attention_factor` here, which transformers obeys, but also `attn_factor`,
    # which it ignores. In published models, the first is always the default.
    factor, stated = scaling.number("factor"), scaling.number("yarn_attn_factor")
    usual = usual_yarn_amplitude(factor, 1, scaling.number("yarn_log_multiplier", 0))
    if not math.isclose(stated, usual, rel_tol=1e-6):
        draft.drop("rope.scaling.yarn_attn_factor")
        _log.warning(
            "%s states %syarn_attn_factor=%g. As in llama.cpp, it is ignored, and YaRN's own %g "
            "is used.",
            *(scaling.model, scaling.prefix, stated, usual),
        )


def _deepseek(draft: _Draft) -> None:
    """Restores the groups of DeepSeek V3's and R1's experts, which the first files lack."""
    sizes = [draft.keys.count(key, 0, least=0) for key in ("embedding_length", "expert_count")]
    if sizes == [7168, 256]:
        draft.fill("expert_group_count", 8)
        draft.fill("expert_group_used_count", 4)


def _gemma3(draft: _Draft) -> None:
    keys, stated = draft.keys, draft.stated
    if not (
        written_by_ollama(draft.metadata)
        or any(key in stated for key in _OLLAMAS_GEMMA3_KEYS)
        or "attention.layer_norm_rms_epsilon" not in stated
        or len(draft.tensors) < len(draft.original.tensors)
    ):
        return
    layers, context = keys.count("block_count"), keys.count("context_length")
    # Other models of this architecture have no window, and may have a cap.
    is_gemma = 0 < keys.count("attention.sliding_window", 0, least=0) < context
    # The converter that wrote the global key also gave Gemma 2's cap to a model with none.
    made_up = "rope.global.freq_base" in stated and keys.number("final_logit_softcapping", 0) == 30
    if made_up or (is_gemma and layers == 26):
        draft.drop("final_logit_softcapping")
    # Ollama's converter leaves out the linear scaling that 4B, 12B and 27B have.
    is_large = layers in (34, 48, 62) or context >= 131_072
    if is_gemma and is_large and keys.number("rope.scaling.factor", 1) == 1:
        draft.set("rope.scaling.type", "linear")
        draft.set("rope.scaling.factor", 8.0)
    # Ollama keeps a template of its own beside the file.
    if is_gemma and "tokenizer.ggml.add_space_prefix" not in draft.metadata:
        draft.values.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)


def _gpt_oss(draft: _Draft) -> None:
    if "rope.scaling.factor" in draft.keys:
        draft.fill("rope.scaling.type", "yarn")
    if draft.stated_architecture != "gptoss":
        return
    # As in the original checkpoint, the rows of the gate and of `up` alternate.
    for suffix in "weight", "bias":
        for name in draft.in_each_layer(f"ffn_gate_up_exps.{suffix}"):
            both = draft.tensors[name]
            if len(both.shape) == 1 or both.shape[1] % 2:
                continue
            (experts, rows, *rest), (outer, row, *inner) = both.shape, both.strides
            for first, part in enumerate(("gate", "up")):
                draft.add_tensor(
                    name.replace("gate_up", part),
                    name,
                    offset=both.offset + first * row,
                    shape=(experts, rows // 2, *rest),
                    strides=(outer, 2 * row, *inner),
                )
            del draft.tensors[name]


def _llama(draft: _Draft) -> None:
    if "attention.head_dim" in draft.keys:  # Ollama's, which works the next key out wrongly.
        draft.drop("rope.dimension_count")
    _mistral_window(draft)


def _mistral_window(draft: _Draft) -> None:
    """Restores the window of Mistral 7B v0.1, which no converter keeps."""
    keys = draft.keys
    if (
        keys.count("context_length") <= _MISTRAL_WINDOW
        or keys.number("rope.freq_base", 10_000) != 10_000
        or keys.number("rope.scaling.factor", 0) > 1
        or keys.count("expert_count", 0, least=0)
        or "attention.sliding_window" in keys
    ):
        return
    names = (draft.metadata.text(f"general.{key}", "") for key in ("name", "base_model.0.name"))
    if any(map(_MISTRAL_7B_FIRST_NAME.search, names)):
        draft.set("attention.sliding_window", _MISTRAL_WINDOW)
    elif all(np.array_equal(keys.get(key), size) for key, size in _MISTRAL_7B.items()):
        # A fine-tune may have turned the window off. Up to its end, that changes nothing.
        draft.set("context_length", _MISTRAL_WINDOW)
        _log.warning(
            "%s has the shape of Mistral 7B v0.1, and does not say whether it kept that model's "
            "sliding window. So its context ends at %s tokens.",
            *(keys.model, f"{_MISTRAL_WINDOW:,}"),
        )


def _mistral3(draft: _Draft) -> None:
    if "vision.block_count" in draft.keys:  # Ollama's, which divided the width by the layers.
        draft.drop("rope.dimension_count")
    if "rope.scaling_beta" in draft.stated:  # Ministral 3, whose YaRN one converter left out.
        draft.keys.text("rope.scaling.type")


def _olmo(draft: _Draft) -> None:
    """Moves YaRN's attention factor from LongRoPE's key, where Ollama puts it."""
    scaling = draft.keys.below("rope.scaling")
    if scaling.text("type", "") == "yarn" and "attn_factor" in scaling:
        draft.set("rope.scaling.yarn_attn_factor", draft.drop("rope.scaling.attn_factor"))


def _phi3(draft: _Draft) -> None:
    """Restores the window that the first files of Phi-3-mini-4k and -medium-4k lack."""
    if draft.keys.count("block_count") in (32, 40) and draft.keys.count("context_length") == 4096:
        draft.fill("attention.sliding_window", 2047)


def _qwen3_5(draft: _Draft) -> None:
    """Marks the recurrent layers of Ollama's files, where they are those with no heads."""
    heads = draft.keys.get("attention.head_count_kv")
    is_ollamas = any(name.endswith(".ssm_dt") for name in draft.original.tensors)
    if is_ollamas and isinstance(heads, np.ndarray):
        draft.fill("attention.recurrent_layers", heads == 0)


def _qwen4(draft: _Draft) -> None:
    """Restores the size of the index's blocks, lost where transformers renamed the layers' kind."""
    key = "attention.compress_ratios"
    if not any(draft.keys.per_layer(key, draft.keys.count("block_count", most=1024), 0)):
        draft.set(key, 4)


_BY_ARCHITECTURE: dict[str, Callable[[_Draft], None]] = {
    "deepseek2": _deepseek,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen4exp": _qwen4,
}
