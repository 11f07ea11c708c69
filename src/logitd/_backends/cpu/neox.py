"""GPT-NeoX, the family of Pythia."""

import math

from logitd import _native
from logitd._backends.cpu.config import Config
from logitd._backends.cpu.parts import Blueprint, Parts, Shape
from logitd._backends.cpu.rotary import rotary_settings, rotation
from logitd._backends.cpu.weights import pack

_DEFAULTS = {
    "max_position_embeddings": 2048,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "use_parallel_residual": True,
}


def _qkv(parts: Parts, name: str) -> _native.Matrix:
    """The checkpoint interleaves queries, keys and values by head."""
    shape = parts.shape
    weight = parts.weights.take(f"{name}.weight", shape.qkv_width, shape.width)
    size = shape.head_size
    starts = [(3 * head + kind) * size for kind in range(3) for head in range(shape.heads)]
    bias = parts.weights.bias(name, shape.qkv_width)
    if bias is not None:
        bias = bias.reshape(shape.heads, 3, size).transpose(1, 0, 2).flatten()
    return pack([weight.rows(start, start + size) for start in starts], bias)


def blueprint(config: Config) -> Blueprint:
    legacy = {
        "rope_theta": config.number("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.number("rotary_pct", 0.25),
    }
    config = config.with_defaults(_DEFAULTS | legacy)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    shape = Shape(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("max_position_embeddings"),
        layers=config.count("num_hidden_layers"),
        width=width,
        inner_width=config.count("intermediate_size"),
        heads=heads,
        key_value_heads=heads,
        head_size=width // heads,
    )
    activation, epsilon = config.activation("hidden_act"), config.number("layer_norm_eps")
    turning = rotation(rotary_settings(config), shape.head_size)
    parallel = bool(config.get("use_parallel_residual"))

    def build(parts: Parts) -> None:
        net = parts.network
        tied = bool(config.get("tie_word_embeddings"))
        head_name = "lm_head" if "lm_head.weight" in parts.weights else "embed_out"
        embedding, head = parts.embedding_and_head("embed_in", head_name, tied)
        x, normed, inner = parts.residual, parts.normed, parts.activated
        rotary = net.add_rotation(*turning)
        net.add_embedding(embedding, x, 1)
        for layer in range(shape.layers):
            at = f"layers.{layer}"
            net.add_norm(parts.layer_norm(f"{at}.input_layernorm", epsilon), x, normed)
            net.add_linear(_qkv(parts, f"{at}.attention.query_key_value"), normed, parts.qkv)
            attention = _native.AttentionLayer(layer, 1 / math.sqrt(shape.head_size), 0, 0)
            net.add_attention(attention, rotary, parts.qkv, parts.attended)
            second_norm = parts.layer_norm(f"{at}.post_attention_layernorm", epsilon)
            if parallel:
                net.add_norm(second_norm, x, normed)
            dense = parts.linear(width, {f"{at}.attention.dense": width})
            net.add_linear(dense, parts.attended, x, True)
            if not parallel:
                net.add_norm(second_norm, x, normed)
            up = parts.linear(width, {f"{at}.mlp.dense_h_to_4h": shape.inner_width})
            down = parts.linear(shape.inner_width, {f"{at}.mlp.dense_4h_to_h": width})
            net.add_linear(up, normed, inner)
            net.add_activation(activation, inner, inner)
            net.add_linear(down, inner, x, True)
        net.add_norm(parts.layer_norm("final_layer_norm", epsilon), x, normed)
        net.set_head(head, normed, 0)

    return Blueprint(shape, build)
