"""From a GGUF file's keys to transformers' config.

The converter drops some settings. For those, each architecture has the values that llama.cpp has.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from logitd._backends.cpu.families.common import FULL, SLIDING
from logitd._backends.gguf.file import GgufFile
from logitd._backends.gguf.metadata import quoted
from logitd._protocol.errors import LoadError

Settings = dict[str, Any]

# A family does work in proportion to these before it meets the tensor that would refute them.
_MOST_LAYERS = 1024
_MOST_HEAD_SIZE = 4096
_SCALINGS = {
    "factor": "factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class _Model:
    """What most architectures state in the same keys."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.tensors = file.tensors
        self.keys = keys = file.metadata.below(architecture)
        blocks = keys.count("block_count", most=_MOST_LAYERS)
        # The last blocks may be for guessing further tokens, which changes no probability.
        self.layers = blocks - keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.width = keys.count("embedding_length")
        self.context = keys.count("context_length")
        self.heads = keys.count("attention.head_count", most=self.width)
        self.key_value_heads = keys.per_layer("attention.head_count_kv", self.layers, self.heads)
        self.head_size = self.size("attention.key_length", self.width // self.heads)
        self.window = keys.count("attention.sliding_window", 0, least=0) or None
        if "token_embd.weight" not in self.tensors:
            raise LoadError(f"{keys.model} lacks the tensor token_embd.weight.")
        self.vocab_size = self.tensors["token_embd.weight"].shape[0]

    def size(self, key: str, default: int | None = None) -> int:
        return self.keys.count(key, default, most=_MOST_HEAD_SIZE)

    def kinds(self, period: int) -> list[str]:
        """The pattern is a flag for each layer, or the period of the layers with no window."""
        key = "attention.sliding_window_pattern"
        slides: Iterable[int] = self.keys.per_layer(key, self.layers, period)
        if not isinstance(self.keys.get(key), np.ndarray):
            slides = [not each or (i + 1) % each for i, each in enumerate(slides)]
        return [SLIDING if each and self.window else FULL for each in slides]

    def divisors(self, name: str) -> list[float]:
        """Of RoPE's frequencies, where the converter worked a scaling out."""
        tensor = self.tensors[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > _MOST_HEAD_SIZE:
            raise LoadError(f"{name} of {self.keys.model} has the shape {tensor.shape}.")
        values = tensor.floats()
        if not ((values > 1e-3) & (values < 1e31)).all():
            raise LoadError(f"{name} of {self.keys.model} holds a number that is out of range.")
        return [float(str(value)) for value in values]

    def rope(self, theta: float = 10_000) -> Settings:
        scaling = self.keys.below("rope.scaling")
        turned = self.size("rope.dimension_count", self.head_size)
        settings: Settings = {"rope_theta": self.keys.number("rope.freq_base", theta)}
        if turned != self.head_size:
            # A little over, as the family rounds down.
            settings["partial_rotary_factor"] = (turned + 0.5) / self.head_size
        factor = scaling.number("factor", self.keys.number("rope.scale_linear", 0))
        kind = scaling.text("type", "linear" if factor else "none")
        trained = scaling.count("original_context_length", self.context)
        settings["original_max_position_embeddings"] = trained
        for name in ("rope_freqs.weight", "rope_factors_short.weight"):
            if name in self.tensors and kind in ("none", "longrope"):
                return settings | {
                    "rope_type": "longrope",
                    "short_factor": self.divisors(name),
                    "attention_factor": scaling.number("attn_factor", 1),
                }
        if kind not in ("none", "linear", "yarn") or "rope_freqs.weight" in self.tensors:
            scaling.refuse("type")
        if scaling.number("attn_factor", 1) != 1:
            scaling.refuse("attn_factor")
        if kind == "none":
            return settings | {"rope_type": "default"}
        if factor < 1e-3:
            scaling.reject("factor", "a positive number")
        stated = {name: scaling.number(key) for key, name in _SCALINGS.items() if key in scaling}
        if "yarn_log_multiplier" in scaling:
            stated |= {"mscale": 1, "mscale_all_dim": scaling.number("yarn_log_multiplier")}
        if "yarn_truncate" in scaling:
            stated["truncate"] = scaling.flag("yarn_truncate", True)
        return settings | stated | {"rope_type": kind, "factor": factor}

    def local_and_global_rope(self, local_theta: float, far: Settings) -> Settings:
        near = {"rope_theta": self.keys.number("rope.freq_base_swa", local_theta)}
        return {"rope_parameters": {SLIDING: near, FULL: far}}

    def like_llama(self, model_type: str) -> Settings:
        inner = self.keys.per_layer("feed_forward_length", self.layers, 0)
        return {
            "model_type": model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": inner[0],
            "max_position_embeddings": self.context,
            "num_attention_heads": self.heads,
            "num_key_value_heads": max(self.key_value_heads),
            "head_dim": self.head_size,
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(),
            "sliding_window": None,
        }

    def experts(self) -> Settings:
        count = self.keys.count("expert_count")
        return {
            "num_local_experts": count,
            "num_experts_per_tok": self.keys.count("expert_used_count", most=count),
            "moe_intermediate_size": self.keys.count("expert_feed_forward_length", 0, least=0),
        }

    def windows(self, period: int) -> Settings:
        return {"sliding_window": self.window, "layer_types": self.kinds(period)}


def _llama(model: _Model) -> Settings:
    if model.keys.count("expert_count", 0, least=0):
        return model.like_llama("mixtral") | model.experts()
    return model.like_llama("llama")


def _mistral3(model: _Model) -> Settings:
    if "attention.temperature_scale" not in model.keys:
        return model.like_llama("mistral")
    growth = {"llama_4_scaling_beta": model.keys.number("attention.temperature_scale")}
    return model.like_llama("ministral3") | {"rope_parameters": model.rope() | growth}


def _smollm3(model: _Model) -> Settings:
    key = "attention.rope_pattern"
    turns = model.keys.per_layer(key, model.layers) if key in model.keys else None
    return model.like_llama("smollm3") | {"no_rope_layers": turns}


def _granite(model: _Model) -> Settings:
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


def _gemma(model: _Model, model_type: str, period: int, layers_of_27b: int) -> Settings:
    """No key holds the scale of attention, which in the 27B models is not the usual one."""
    scalar = model.width // model.heads if model.layers == layers_of_27b else model.head_size
    return model.like_llama(model_type) | model.windows(period) | {"query_pre_attn_scalar": scalar}


def _gemma2(model: _Model) -> Settings:
    model.window = model.window or 4096
    return _gemma(model, "gemma2", 2, 46) | {
        "attn_logit_softcapping": model.keys.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": model.keys.number("final_logit_softcapping", 30),
    }


def _gemma3(model: _Model) -> Settings:
    return (
        _gemma(model, "gemma3_text", 6, 62)
        | model.local_and_global_rope(10_000, model.rope())
        | {"final_logit_softcapping": model.keys.number("final_logit_softcapping", 0)}
    )


def _gemma4(model: _Model) -> Settings:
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


def _gpt2(model: _Model) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": model.layers,
        "n_embd": model.width,
        "n_inner": model.keys.count("feed_forward_length"),
        "n_positions": model.context,
        "n_head": model.heads,
        "layer_norm_epsilon": model.keys.number("attention.layer_norm_epsilon"),
    }


def _neox(model: _Model) -> Settings:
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


def _gpt_oss(model: _Model) -> Settings:
    experts = model.experts()
    return (model.like_llama("gpt_oss") | model.windows(2) | experts) | {
        "intermediate_size": experts["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | model.rope(),
    }


def _lfm2(model: _Model) -> Settings:
    if model.window:
        model.keys.refuse("attention.sliding_window")
    settings = model.like_llama("lfm2")
    return settings | {
        "layer_types": [FULL if count else "conv" for count in model.key_value_heads],
        "norm_eps": settings["rms_norm_eps"],
        "conv_L_cache": model.keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _olmo(model: _Model) -> Settings:
    if not model.window:
        return model.like_llama("olmo2")
    far = model.rope()
    rope = model.local_and_global_rope(far["rope_theta"], far)
    return model.like_llama("olmo3") | model.windows(4) | rope


def _phi3(model: _Model) -> Settings:
    trained = "original_max_position_embeddings"
    return model.like_llama("phi3") | {
        "sliding_window": model.window,
        trained: model.rope()[trained],
    }


def _qwen3_moe(model: _Model) -> Settings:
    return model.like_llama("qwen3_moe") | model.experts() | {"norm_topk_prob": True}


def _qwen3_5(model: _Model) -> Settings:
    keys = model.keys
    value_heads = keys.count("ssm.time_step_rank")
    if value_heads % (key_heads := keys.count("ssm.group_count")):
        keys.reject("ssm.group_count", "a divisor of ssm.time_step_rank")
    settings = model.like_llama("qwen3_5_text") | {
        "partial_rotary_factor": 1,
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "linear_value_heads_tiled": True,
    }
    if (key := "attention.recurrent_layers") in keys:
        recurrent = keys.per_layer(key, model.layers)
        settings["layer_types"] = ["linear_attention" if each else FULL for each in recurrent]
    return settings


def _qwen3_5_moe(model: _Model) -> Settings:
    return (_qwen3_5(model) | model.experts()) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": model.keys.count("expert_shared_feed_forward_length"),
    }


ARCHITECTURES: dict[str, Callable[[_Model], Settings]] = {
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
    model = _Model(file, architecture)
    if not model.keys.flag("attention.causal", True):
        model.keys.refuse("attention.causal")
    return ARCHITECTURES[architecture](model) | {
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
