"""From a config's `model_type` to a decoder. Each family puts its own together from parts."""

from collections.abc import Callable
from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    neox,
    olmo,
    phi,
    qwen,
    qwen3_5,
)

FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "gpt2": gpt2.gpt2,
    "gpt_neox": neox.neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "lfm2": lfm2.lfm2,
    "llama": llama.llama,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "smollm3": llama.smollm3,
}
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": None,
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""The family of each one's `text_config`, or None where that names it."""
_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")


def describe(config: Config) -> Decoder:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES and kind not in MULTIMODAL:
        config.refuse("model_type")
    names = config.get("architectures")
    if names and not any(str(name).endswith(_LANGUAGE_MODELS) for name in names):
        config.refuse("architectures")
    if config.get("is_causal") is False:
        config.refuse("is_causal")
    return FAMILIES[kind](config) if kind in FAMILIES else _text_half(config, kind)


def _text_half(config: Config, kind: str) -> Decoder:
    text = config.section("text_config")
    family = MULTIMODAL[kind] or str(text.values.get("model_type", "mistral"))
    if family not in FAMILIES:
        text.refuse("model_type")
    if kind == "gemma3":
        # Only the text-only class of transformers applies this cap.
        text.refuse_if_set("final_logit_softcapping")
    elif not text.values:
        config.refuse("text_config")
    decoder = FAMILIES[family](text)
    tied = config.values.get("tie_word_embeddings", kind == "mistral3")
    return replace(decoder, tied=decoder.tied or bool(tied))
