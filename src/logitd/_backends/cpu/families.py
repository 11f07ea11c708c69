"""From a config's `model_type` to a blueprint. Most families are settings of the Llama decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from logitd._backends.cpu import gpt2, neox
from logitd._backends.cpu.config import Config
from logitd._backends.cpu.llama import Llama
from logitd._backends.cpu.parts import Blueprint, Shape
from logitd._backends.cpu.rotary import Rotation, rotary_settings, rotation

_SLIDING, _FULL = "sliding_attention", "full_attention"
_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")

_LLAMA = {
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_PHI3 = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_SMOLLM3 = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "sliding_window_pattern": 6,
}


def _decoder(
    config: Config,
    slides: Callable[[int], bool] | None = None,
    *,
    activation: str = "hidden_act",
    rotary: Config | None = None,
    partial_rotary: bool = False,
) -> Llama:
    """`slides` says which layers have a window where the config has no `layer_types`."""
    config = config.with_defaults(_LLAMA)
    config.refuse_if_set("use_bidirectional_attention")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    shape = Shape(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("max_position_embeddings"),
        layers=config.count("num_hidden_layers"),
        width=width,
        inner_width=config.count("intermediate_size"),
        heads=heads,
        key_value_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", width // heads),
    )
    rotary = rotary or rotary_settings(config)
    if not partial_rotary and rotary.number("partial_rotary_factor", 1) != 1:
        rotary.refuse("partial_rotary_factor")
    return Llama(
        config=config,
        shape=shape,
        windows=_windows(config, shape.layers, slides),
        rotations=[rotation(rotary, shape.head_size)] * shape.layers,
        activation=config.activation(activation),
    )


def _windows(config: Config, layers: int, slides: Callable[[int], bool] | None) -> list[int]:
    kinds = config.per_layer("layer_types", layers)
    if kinds is None:
        windowed = slides if config.get("sliding_window") is not None else None
        kinds = [_SLIDING if windowed and windowed(i) else _FULL for i in range(layers)]
    if any(kind != _FULL and (kind != _SLIDING or slides is None) for kind in kinds):
        config.refuse("layer_types")
    return [config.count("sliding_window") if kind == _SLIDING else 0 for kind in kinds]


def _mistral(config: Config) -> Llama:
    return _decoder(config.with_defaults(_MISTRAL), lambda _: True)


def _qwen2(config: Config) -> Llama:
    config = config.with_defaults(_QWEN)
    first = config.number("max_window_layers")
    return _decoder(config, lambda i: bool(config.get("use_sliding_window")) and i >= first)


def _qwen3(config: Config) -> Llama:
    return replace(_qwen2(config.with_defaults({"head_dim": 128})), head_norms=True)


def _phi3(config: Config) -> Llama:
    config = config.with_defaults(_PHI3).with_defaults(_LLAMA)
    # transformers reads Phi-3's "yarn" as longrope, and has no other scaling for it.
    if (rotary := rotary_settings(config)).get("rope_type") != "default":
        rotary.refuse("rope_type")
    return replace(_decoder(config, lambda _: True, partial_rotary=True), fused=True)


def _smollm3(config: Config) -> Llama:
    config = config.with_defaults(_SMOLLM3)
    layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval")
    # Despite its name, the list has 1 for the layers that do rotate.
    rotates = config.per_layer("no_rope_layers", layers) or [
        (i + 1) % interval for i in range(layers)
    ]
    decoder = _decoder(config, lambda i: bool(config.get("use_sliding_window")) and not rotates[i])
    turning = decoder.rotations[0]
    return replace(decoder, rotations=[turning if flag else None for flag in rotates])


def _gemma(config: Config, period: int, rotary: Config | None = None) -> Llama:
    decoder = _decoder(
        config, lambda i: (i + 1) % period != 0, activation="hidden_activation", rotary=rotary
    )
    return replace(
        decoder,
        gemma=True,
        query_size=config.number("query_pre_attn_scalar"),
        attention_cap=config.number("attn_logit_softcapping", 0),
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def _gemma2(config: Config) -> Llama:
    return _gemma(config.with_defaults(_GEMMA2), period=2)


def _gemma3(config: Config) -> Llama:
    config = config.with_defaults(_GEMMA3)
    config.refuse_if_set("attn_logit_softcapping")
    by_kind = config.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not set(by_kind) <= {_FULL, _SLIDING}:
        config.refuse("rope_parameters")
    far = {"rope_type": None, **by_kind.get(_FULL, {}), **(config.get("rope_scaling") or {})}
    near = {"rope_theta": config.get("rope_local_base_freq"), **by_kind.get(_SLIDING, {})}
    decoder = _gemma(config, config.count("sliding_window_pattern"), rotary_settings(config, far))
    local = rotation(rotary_settings(config, near), decoder.shape.head_size)
    rotations: Sequence[Rotation | None] = [
        local if window else turning
        for window, turning in zip(decoder.windows, decoder.rotations, strict=True)
    ]
    return replace(decoder, head_norms=True, rotations=rotations)


def _gemma3_with_vision(config: Config) -> Llama:
    text = Config(config.model, config.get("text_config") or {})
    # Only the text-only class of transformers applies this cap.
    text.refuse_if_set("final_logit_softcapping")
    return _gemma3(text)


_LLAMA_FAMILIES: dict[str, Callable[[Config], Llama]] = {
    "llama": _decoder,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3_with_vision,
}
_OTHER_FAMILIES = {"gpt2": gpt2.blueprint, "gpt_neox": neox.blueprint}


def blueprint(config: Config) -> Blueprint:
    family = str(config.get("model_type"))
    if family not in _LLAMA_FAMILIES and family not in _OTHER_FAMILIES:
        config.refuse("model_type")
    names = config.get("architectures")
    if names and not any(str(name).endswith(_LANGUAGE_MODELS) for name in names):
        config.refuse("architectures")
    if config.get("is_causal") is False:
        config.refuse("is_causal")
    if family in _OTHER_FAMILIES:
        return _OTHER_FAMILIES[family](config)
    return _LLAMA_FAMILIES[family](config).blueprint()
