"""The settings that most architectures state in the same keys."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from logitd._models.config import FULL, SLIDING
from logitd._models.gguf.file import GgufFile
from logitd._protocol.errors import LoadError

Settings = dict[str, Any]

# A family does work in proportion to these before it meets the tensor that would refute them.
_MOST_LAYERS = 1024
_MOST_HEAD_SIZE = 4096
_SIGMOID = 2  # llama.cpp's number for that routing
_SCALINGS = {
    "factor": "factor",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class Hyperparameters:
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

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def kinds(self, period: int) -> list[str]:
        """Lists each layer's kind, from a flag for each or the period of those with no window."""
        key = "attention.sliding_window_pattern"
        slides: Iterable[int] = self.keys.per_layer(key, self.layers, period)
        if not isinstance(self.keys.get(key), np.ndarray):
            slides = [not each or (i + 1) % each for i, each in enumerate(slides)]
        return [SLIDING if each and self.window else FULL for each in slides]

    def divisors(self, name: str) -> list[float]:
        """Reads the divisors of RoPE's frequencies, where the converter worked a scaling out."""
        tensor = self.tensors[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > _MOST_HEAD_SIZE:
            raise LoadError(f"{name} of {self.keys.model} has the shape {tensor.shape}.")
        values = tensor.floats()
        if not ((values > 1e-3) & (values < 1e31)).all():
            raise LoadError(f"{name} of {self.keys.model} holds a number that is out of range.")
        return [float(str(value)) for value in values]

    def rope(self) -> Settings:
        scaling = self.keys.below("rope.scaling")
        turned = self.size("rope.dimension_count", self.head_size)
        settings: Settings = {"rope_theta": self.keys.number("rope.freq_base", 10_000)}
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
            stated["mscale"] = scaling.number("mscale", 1)
            stated["mscale_all_dim"] = scaling.number("yarn_log_multiplier")
        if "yarn_truncate" in scaling:
            stated["truncate"] = scaling.flag("yarn_truncate", True)
        return settings | stated | {"rope_type": kind, "factor": factor}

    def proportional_rope(self) -> Settings:
        settings = self.rope()
        # A pair that does not turn has a vast divisor.
        divisors = settings.pop("short_factor", [1])
        turning = divisors.count(1)
        if min(divisors[turning:], default=1e30) < 1e29:
            raise LoadError(f"rope_freqs.weight of {self.keys.model} is not a proportional RoPE's.")
        share = min((turning + 0.25) / len(divisors), 1)
        return settings | {"rope_type": "proportional", "partial_rotary_factor": share}

    def local_and_global_rope(self, local_theta: float, far: Settings) -> Settings:
        near = {"rope_theta": self.keys.number("rope.freq_base_swa", local_theta)}
        return {"rope_parameters": {SLIDING: near, FULL: far}}

    def like_llama(self, model_type: str, epsilon: str = "layer_norm_rms_epsilon") -> Settings:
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
            "rms_norm_eps": self.keys.number(f"attention.{epsilon}"),
            "rope_parameters": self.rope(),
            "sliding_window": None,
        }

    def like_granite(self, model_type: str) -> Settings:
        return self.like_llama(model_type) | {
            "attention_multiplier": self.keys.number("attention.scale", 0) or self.head_size**-0.5,
            "embedding_multiplier": self.keys.number("embedding_scale", 0) or 1,
            "residual_multiplier": self.keys.number("residual_scale", 0) or 1,
            "logits_scaling": self.keys.number("logit_scale", 0) or 1,
        }

    def experts(self) -> Settings:
        count = self.keys.count("expert_count")
        return {
            "num_local_experts": count,
            "num_experts_per_tok": self.keys.count("expert_used_count", most=count),
            "moe_intermediate_size": self.keys.count("expert_feed_forward_length", 0, least=0),
        }

    def sigmoid_experts(self) -> Settings:
        keys = self.keys
        # A file that does not say has a softmax, unless it has the biases that sigmoids come with.
        if keys.count("expert_gating_func", 1 + self.has("exp_probs_b.bias")) != _SIGMOID:
            raise LoadError(
                f"logitd routes the experts of this architecture by sigmoids alone, and "
                f"{keys.model} does not ({keys.prefix}expert_gating_func)."
            )
        return self.experts() | {
            "n_group": keys.count("expert_group_count", 1, least=0) or 1,
            "topk_group": keys.count("expert_group_used_count", 1, least=0) or 1,
            "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }

    def windows(self, period: int) -> Settings:
        return {"sliding_window": self.window, "layer_types": self.kinds(period)}
