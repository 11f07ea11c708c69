"""From a GGUF file's keys to transformers' config.

The converter drops some settings. For those, each architecture has the values that llama.cpp has.
"""

from collections.abc import Callable

from logitd._models.config import FULL, SLIDING
from logitd._models.gguf import hybrids
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.hyperparameters import Hyperparameters, Settings
from logitd._models.gguf.metadata import quoted
from logitd._protocol.errors import LoadError


def _mistral_window(model: Hyperparameters) -> Settings:
    """The settings of a window in every layer, unless it spans the whole context."""
    return model.windows(0) if model.window and model.window < model.context else {}


def _llama(model: Hyperparameters) -> Settings:
    window = _mistral_window(model)
    if model.keys.count("expert_count", 0, least=0):
        return model.like_llama("mixtral") | model.experts() | window
    return model.like_llama("mistral" if window else "llama") | window


def _mistral3(model: Hyperparameters) -> Settings:
    if "attention.temperature_scale" not in model.keys:
        return model.like_llama("mistral") | _mistral_window(model)
    growth = {"llama_4_scaling_beta": model.keys.number("attention.temperature_scale")}
    settings = model.like_llama("ministral3") | _mistral_window(model)
    return settings | {"rope_parameters": model.rope() | growth}


def _smollm3(model: Hyperparameters) -> Settings:
    key = "attention.rope_pattern"
    turns = model.keys.per_layer(key, model.layers) if key in model.keys else None
    return model.like_llama("smollm3") | {"no_rope_layers": turns}


def _granite(model: Hyperparameters) -> Settings:
    keys = model.keys
    if not keys.flag("rope.scaling.finetuned", True):  # It stands for having RoPE at all.
        keys.refuse("rope.scaling.finetuned")
    settings = model.like_granite("granite")
    if keys.count("expert_count", 0, least=0):
        return settings | model.experts() | {"model_type": "granitemoe"}
    return settings


def _gemma(model: Hyperparameters, model_type: str, period: int, layers_of_27b: int) -> Settings:
    """Reads Gemma's settings. No key holds the 27B models' unusual scale of attention."""
    scalar = model.width // model.heads if model.layers == layers_of_27b else model.head_size
    return model.like_llama(model_type) | model.windows(period) | {"query_pre_attn_scalar": scalar}


def _gemma2(model: Hyperparameters) -> Settings:
    model.window = model.window or 4096
    return _gemma(model, "gemma2", 2, 46) | {
        "attn_logit_softcapping": model.keys.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": model.keys.number("final_logit_softcapping", 30),
    }


def _gemma3(model: Hyperparameters) -> Settings:
    return (
        _gemma(model, "gemma3_text", 6, 62)
        | model.local_and_global_rope(10_000, model.rope())
        | {"final_logit_softcapping": model.keys.number("final_logit_softcapping", 0)}
    )


def _gemma4(model: Hyperparameters) -> Settings:
    keys, kinds, far = model.keys, model.kinds(6), model.proportional_rope()
    sizes = {SLIDING: model.size("attention.key_length_swa"), FULL: model.head_size}
    heads = [
        {"head_dim": sizes[kind], "num_key_value_heads": count}
        for kind, count in zip(kinds, model.key_value_heads, strict=True)
    ]
    inner = keys.per_layer("feed_forward_length", model.layers)
    first_full = f"blk.{[*kinds, FULL].index(FULL)}"
    settings = model.like_llama("gemma4_text") | model.windows(6)
    settings |= model.local_and_global_rope(10_000, far) | {
        "per_layer_config": {str(layer): own for layer, own in enumerate(heads)},
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in model.tensors
        and f"{first_full}.attn_v.weight" not in model.tensors,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": inner[-1] == 2 * inner[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": model.vocab_size,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
    }
    if keys.count("expert_count", 0, least=0):
        experts = model.experts()
        settings |= experts | {
            "enable_moe_block": True,
            "num_experts": experts["num_local_experts"],
            "top_k_experts": experts["num_experts_per_tok"],
        }
    return settings


def _like_deepseek(model: Hyperparameters, model_type: str) -> Settings:
    return (model.like_llama(model_type) | model.sigmoid_experts()) | {
        "first_k_dense_replace": model.keys.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": model.keys.count("expert_shared_count"),
    }


def _deepseek(model: Hyperparameters) -> Settings:
    keys = model.keys
    if "attention.temperature_scale" in keys:
        keys.refuse("attention.temperature_scale")
    # The first files have the sizes of the expanded heads in the usual keys.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    model.head_size = turned = model.size("rope.dimension_count")
    rope = model.rope()
    if "mscale_all_dim" in rope:  # The converter keeps a tenth of it, and drops its equal.
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    return _like_deepseek(model, "deepseek_v3") | {
        "rope_parameters": rope,
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0),
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": model.size(f"attention.key_length{suffix}") - turned,
        "v_head_dim": model.size(f"attention.value_length{suffix}"),
    }


def _glm4_moe(model: Hyperparameters) -> Settings:
    return _like_deepseek(model, "glm4_moe") | {
        "partial_rotary_factor": 1,
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def _gpt2(model: Hyperparameters) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": model.layers,
        "n_embd": model.width,
        "n_inner": model.keys.count("feed_forward_length"),
        "n_positions": model.context,
        "n_head": model.heads,
        "layer_norm_epsilon": model.keys.number("attention.layer_norm_epsilon"),
    }


def _neox(model: Hyperparameters) -> Settings:
    if model.heads * model.head_size != model.width:
        model.keys.reject("embedding_length", "the size of a head times their number")
    return {
        "model_type": "gpt_neox",
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "intermediate_size": model.keys.count("feed_forward_length"),
        "max_position_embeddings": model.context,
        "num_attention_heads": model.heads,
        "layer_norm_eps": model.keys.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": model.keys.flag("use_parallel_residual", True),
        "rope_parameters": {"partial_rotary_factor": 1} | model.rope(),
    }


def _gpt_oss(model: Hyperparameters) -> Settings:
    experts = model.experts()
    return (model.like_llama("gpt_oss") | model.windows(2) | experts) | {
        "intermediate_size": experts["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | model.rope(),
    }


def _olmo(model: Hyperparameters) -> Settings:
    if not model.window:
        return model.like_llama("olmo2")
    far = model.rope()
    rope = model.local_and_global_rope(far["rope_theta"], far)
    return model.like_llama("olmo3") | model.windows(4) | rope


def _phi3(model: Hyperparameters) -> Settings:
    trained = "original_max_position_embeddings"
    return model.like_llama("phi3") | {
        "sliding_window": model.window,
        trained: model.rope()[trained],
    }


def _qwen3_moe(model: Hyperparameters) -> Settings:
    normalises = model.keys.flag("norm_top_k_prob", True)
    return model.like_llama("qwen3_moe") | model.experts() | {"norm_topk_prob": normalises}


ARCHITECTURES: dict[str, Callable[[Hyperparameters], Settings]] = {
    "deepseek2": _deepseek,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _neox,
    "granite": _granite,
    "granitehybrid": hybrids.granite_hybrid,
    "granitemoe": _granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "lfm3": hybrids.lfm3,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda model: model.like_llama("qwen2"),
    "qwen3": lambda model: model.like_llama("qwen3"),
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": hybrids.qwen3_next,
    "qwen3vl": lambda model: model.like_llama("qwen3"),
    "qwen3vlmoe": _qwen3_moe,
    "qwen4exp": hybrids.qwen4,
    "smollm3": _smollm3,
}


def read_config(file: GgufFile) -> Settings:
    metadata = file.metadata
    if metadata.text("general.type", "model") != "model":
        metadata.refuse("general.type", "Give the file of a language model.")
    if (architecture := metadata.text("general.architecture")) not in ARCHITECTURES:
        metadata.refuse("general.architecture", f"It runs {', '.join(ARCHITECTURES)}.")
    if rotated := [key for key in metadata.values if ".hadamard." in key]:
        raise LoadError(f"logitd does not implement {quoted(rotated[0])} of {metadata.model}.")
    model = Hyperparameters(file, architecture)
    if not model.keys.flag("attention.causal", True):
        model.keys.refuse("attention.causal")
    return ARCHITECTURES[architecture](model) | {
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
