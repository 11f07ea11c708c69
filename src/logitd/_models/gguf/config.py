"""From a GGUF file's keys to transformers' config.

The converter drops some settings. For those, each architecture has the values that llama.cpp has.
"""

from collections.abc import Callable

from logitd._models.config import FULL, SLIDING
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.hyperparameters import Hyperparameters, Settings
from logitd._models.gguf.metadata import quoted
from logitd._protocol.errors import LoadError

# The family orders this many rows before it meets the tensor that would refute the number.
_MOST_STATE_WIDTH = 1 << 20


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
    settings = model.like_llama("granite") | {
        "attention_multiplier": keys.number("attention.scale", 0) or model.head_size**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1,
        "residual_multiplier": keys.number("residual_scale", 0) or 1,
        "logits_scaling": keys.number("logit_scale", 0) or 1,
    }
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
    keys, kinds, far = model.keys, model.kinds(6), model.rope()
    # A pair that does not turn has a vast divisor.
    divisors = far.pop("short_factor", [1])
    turning = divisors.count(1)
    if min(divisors[turning:], default=1e30) < 1e29:
        raise LoadError(f"rope_freqs.weight of {keys.model} is not a proportional RoPE's.")
    share = min((turning + 0.25) / len(divisors), 1)
    far |= {"rope_type": "proportional", "partial_rotary_factor": share}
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


def _lfm2(model: Hyperparameters) -> Settings:
    if model.window:
        model.keys.refuse("attention.sliding_window")
    settings = model.like_llama("lfm2")
    return settings | {
        "layer_types": [FULL if count else "conv" for count in model.key_value_heads],
        "norm_eps": settings["rms_norm_eps"],
        "conv_L_cache": model.keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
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


def _qwen3_5(model: Hyperparameters) -> Settings:
    keys = model.keys
    value_heads = model.size("ssm.time_step_rank")
    if value_heads % (key_heads := keys.count("ssm.group_count")):
        keys.reject("ssm.group_count", "a divisor of ssm.time_step_rank")
    settings = model.like_llama("qwen3_5_text") | {
        "partial_rotary_factor": 1,
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.count("ssm.inner_size", most=_MOST_STATE_WIDTH)
        // value_heads,
        "linear_value_heads_tiled": keys.flag("ssm.v_head_reordered", True),
    }
    if (key := "attention.recurrent_layers") in keys:
        recurrent = keys.per_layer(key, model.layers)
        settings["layer_types"] = ["linear_attention" if each else FULL for each in recurrent]
    return settings


def _qwen3_5_moe(model: Hyperparameters) -> Settings:
    return (_qwen3_5(model) | model.experts()) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": model.keys.count("expert_shared_feed_forward_length"),
    }


ARCHITECTURES: dict[str, Callable[[Hyperparameters], Settings]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _neox,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda model: model.like_llama("qwen2"),
    "qwen3": lambda model: model.like_llama("qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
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
