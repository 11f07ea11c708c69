"""Gemma 4, dense and with experts."""

import math
from dataclasses import dataclass, replace
from functools import partial

from logitd import _native
from logitd._models.config import FULL, SLIDING, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.graph import GraphBuilder, can_map, split
from logitd._models.layers.attention import Attention, Heads, separate_qkv
from logitd._models.layers.base import Block, Chain, Part, Residual, Sum, Times
from logitd._models.layers.experts import Experts
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.norms import RmsNorm
from logitd._models.weights import Linear, Weights
from logitd._native import Activation, View

_DEFAULTS = common.DEFAULTS | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_UNIFIED = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_ROPE = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}


@dataclass(frozen=True)
class _PerLayerInputs:
    """A small vector for each layer, from a second embedding and a projection of the first."""

    layers: int
    size: int
    vocab_size: int
    norm: RmsNorm

    def apply(self, graph: GraphBuilder, x: View) -> None:
        width = self.layers * self.size
        tensor = graph.weights.take("embed_tokens_per_layer.weight", self.vocab_size, width)
        mapped = can_map(tensor)
        table = graph.mapped_table([tensor]) if mapped else graph.matrix(Linear(tensor))
        inputs = graph.shared[self] = graph.lasting_buffer(width)
        graph.add(_native.Embed(table, False, math.sqrt(self.size / 2), inputs, mapped))
        with graph.scope():
            projected = graph.project("per_layer_model_projection", x, graph.buffer(width))
            Times(1 / math.sqrt(x.width)).build(graph, projected, projected, False)
            self.norm.build(graph, projected, projected, False)
            Times(math.sqrt(0.5)).build(graph, projected, inputs, True)


@dataclass(frozen=True)
class _PerLayerGate:
    inputs: _PerLayerInputs
    layer: int
    activation: Activation

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        size = self.inputs.size
        _, own = split(graph.shared[self.inputs], self.layer * size, size)
        with graph.scope():
            gate = graph.project("per_layer_input_gate", x, graph.buffer(size))
            graph.add(_native.Activate(self.activation, gate, own, gate))
            graph.project("per_layer_projection", gate, out, accumulate)


class _LayerScalar:
    def apply(self, graph: GraphBuilder, x: View) -> None:
        graph.weights.expect_layout("layer_scalar")
        Times(graph.weights.floats("layer_scalar", 1).item()).build(graph, x, x, False)


@dataclass(frozen=True)
class _RouterNorm:
    epsilon: float

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weight = graph.weights.floats("router.scale", x.width) / math.sqrt(x.width)
        graph.add(_native.Normalise(weight.tolist(), [], self.epsilon, False, x, out, accumulate))


def _keys_as_values(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    keys = weights.linear("k_proj", heads.key_width, width)
    return [weights.linear("q_proj", heads.query_width, width), keys, keys]


def _queries_alone(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    """Takes only the queries, and ignores the unused keys and values that checkpoints keep."""
    weights.ignore("k_proj.weight", "v_proj.weight", "k_norm.weight")
    return [weights.linear("q_proj", heads.query_width, width)]


def _heads(config: Config, layer: int, kind: str) -> Heads:
    """Reads a layer's heads, from `per_layer_config` or an older config's global keys."""
    own = {}
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        for key in listed.values:
            if key.isdecimal() and int(key) == layer:
                own = dict(listed.section(key).values)
        if not set(own) <= {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config")
    elif kind == FULL:
        own["head_dim"] = config.get("global_head_dim")
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return common.heads(config.with_values(own))


def _attention(config: Config, layer: int, kind: str, reuses_kv: bool) -> Attention:
    heads = _heads(config, layer, kind)
    layout = _keys_as_values if kind == FULL and config.flag("attention_k_eq_v") else separate_qkv
    return Attention(
        heads=heads,
        rope=common.rope_of_kind(config, kind, _ROPE, heads.size),
        window=config.count("sliding_window") if kind == SLIDING else 0,
        scale=1,
        query_norm=common.norm(config, "q_norm", heads.size),
        key_norm=common.norm(config, "k_norm", heads.size),
        value_norm=RmsNorm(None, config.number("rms_norm_eps"), heads.size),
        layout=_queries_alone if reuses_kv else layout,
        reuses_kv=reuses_kv,
    )


def _feed_forward(config: Config, reuses_kv: bool) -> Part:
    norm, activation = partial(common.norm, config), config.activation("hidden_activation")
    widening = 2 if reuses_kv and config.flag("use_double_wide_mlp") else 1
    mlp = GatedMlp(widening * config.count("intermediate_size"), activation)
    dense = Chain(norm("pre_feedforward_layernorm"), mlp)
    if not config.flag("enable_moe_block"):
        return dense
    experts = Experts(
        count=config.count("num_experts"),
        per_token=config.count("top_k_experts"),
        inner_width=config.count("moe_intermediate_size"),
        activation=activation,
        name="",
        router="router.proj",
        router_norm=_RouterNorm(config.number("rms_norm_eps")),
        expert_norm=norm("pre_feedforward_layernorm_2"),
        scales="router.per_expert_scale",
    )
    after = "post_feedforward_layernorm"
    return Sum([Chain(dense, norm(f"{after}_1")), Chain(experts, norm(f"{after}_2"))])


def _per_layer_inputs(config: Config) -> _PerLayerInputs | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    size = config.count("hidden_size_per_layer_input")
    vocab_size = config.count("vocab_size_per_layer_input")
    if vocab_size < config.count("vocab_size"):
        config.refuse("vocab_size_per_layer_input")
    norm = common.norm(config, "per_layer_projection_norm", size)
    return _PerLayerInputs(len(config.layer_numbers()), size, vocab_size, norm)


def gemma4(config: Config) -> Decoder:
    if config.get("use_bidirectional_attention") == "vision":
        config = config.with_values({"use_bidirectional_attention": None})
    config = config.with_defaults(_DEFAULTS)
    kinds = common.layer_kinds(config, (FULL, SLIDING), lambda i: SLIDING if (i + 1) % 6 else FULL)
    kinds[-1] = FULL
    owners = len(kinds) - int(config.number("num_kv_shared_layers", 0))
    if owners < 1 or set(kinds[:owners]) != set(kinds):
        config.refuse("num_kv_shared_layers")

    norm, inputs = partial(common.norm, config), _per_layer_inputs(config)
    layers: list[list[Block]] = []
    for index, kind in enumerate(kinds):
        attention = _attention(config, index, kind, index >= owners)
        layer: list[Block] = [
            Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Residual(_feed_forward(config, index >= owners), norm("post_feedforward_layernorm")),
        ]
        if inputs:
            gate = _PerLayerGate(inputs, index, config.activation("hidden_activation"))
            layer.append(Residual(gate, norm("post_per_layer_input_norm")))
        layers.append([*layer, _LayerScalar()])
    return replace(
        common.decoder(config, layers, attention.rope),
        embedding_scale=math.sqrt(config.count("hidden_size")),
        prologue=[inputs] if inputs else [],
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def gemma4_unified(config: Config) -> Decoder:
    return gemma4(config.with_defaults(_UNIFIED))
