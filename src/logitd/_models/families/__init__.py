"""From a config's `model_type` to a decoder. Each family puts its own together from parts."""

from collections.abc import Callable
from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import (
    deepseek,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    nemotron,
    neox,
    olmo,
    phi,
)
from logitd._models.families.gemma import gemma3, gemma4
from logitd._models.families.qwen import qwen3, qwen3_5, qwen4
from logitd._models.heads.backbone import LANGUAGE_MODELS

Family = Callable[[Config], Decoder]

FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma3.gemma2,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_neox": neox.neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron.nemotron_h,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "olmo_hybrid": olmo.olmo_hybrid,
    "phi3": phi.phi3,
    "qwen2": qwen3.qwen2,
    "qwen3": qwen3.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen3.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen4_exp_text": qwen4.qwen4_moe,
    "qwen4_moe_text": qwen4.qwen4_moe,
    "qwen4_text": qwen4.qwen4,
    "smollm3": llama.smollm3,
}
MULTIMODAL: dict[str, Family | None] = {
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "lfm2_vl": lfm.lfm2,
    "lfm3_vl": lfm.lfm3,
    "mistral3": None,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_vl": qwen3.qwen3_vl,
    "qwen3_vl_moe": qwen3.qwen3_vl_moe,
    "qwen4": qwen4.qwen4,
    "qwen4_exp": qwen4.qwen4_moe,
    "qwen4_moe": qwen4.qwen4_moe,
}
"""The family of each one's `text_config`, or None where that names it."""


def describe(config: Config) -> Decoder:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES and kind not in MULTIMODAL:
        config.refuse("model_type")
    names = config.get("architectures")
    if names and not any(str(name).endswith(LANGUAGE_MODELS) for name in names):
        config.refuse("architectures")
    if config.get("is_causal") is False:
        config.refuse("is_causal")
    return FAMILIES[kind](config) if kind in FAMILIES else _text_half(config, kind)


def _text_half(config: Config, kind: str) -> Decoder:
    text = config.section("text_config")
    family = MULTIMODAL[kind] or FAMILIES.get(str(text.values.get("model_type", "mistral")))
    if family is None:
        text.refuse("model_type")
    if kind == "gemma3":
        # Only the text-only class of transformers applies this cap.
        text.refuse_if_set("final_logit_softcapping")
    elif not text.values:
        config.refuse("text_config")
    decoder = family(text)
    tied = config.values.get("tie_word_embeddings", kind == "mistral3")
    return replace(decoder, tied=decoder.tied or bool(tied))
