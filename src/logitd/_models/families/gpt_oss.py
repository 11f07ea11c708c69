"""gpt-oss."""

from collections.abc import Iterator
from dataclasses import replace

from logitd import _native
from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.experts import Expert, by_tensor, separate
from logitd._models.tensors import Tensor
from logitd._models.weights import Linear, Weights

_DEFAULTS = common.DEFAULTS | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def _interleaved(weights: Weights, count: int, width: int, inner: int) -> Iterator[Expert]:
    """Finds stacked experts whose outputs of the gate and of `up` alternate."""

    def layers(name: str, inputs: int, outputs: int) -> Iterator[Linear]:
        if f"{name}_blocks" in weights:
            tensors = weights.take(f"{name}_blocks", count, outputs, inputs).unstack()
        else:
            tensors = map(Tensor.transpose, weights.take(name, count, inputs, outputs).unstack())
        return map(Linear, tensors, weights.take(f"{name}_bias", count, outputs).unstack())

    first = layers("experts.gate_up_proj", width, 2 * inner)
    for both, down in zip(first, layers("experts.down_proj", inner, width), strict=True):
        yield Expert(both[0::2], both[1::2], down)


def gpt_oss(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    slope, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    experts = replace(
        common.experts(config, "intermediate_size"),
        activation=_native.ClampedSwiglu(slope, limit),
        router="router",
        layout=by_tensor("experts.0.gate_proj.weight", separate(), _interleaved),
    )
    attention = replace(common.attention(config), sinks=True)
    return common.llama_like(config, attention, experts, lambda i: i % 2 == 0)
