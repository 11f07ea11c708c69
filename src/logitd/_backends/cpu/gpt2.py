"""GPT-2."""

import math

from logitd import _native
from logitd._backends.cpu.config import Config
from logitd._backends.cpu.parts import NO_ROTATION, Blueprint, Parts, Shape
from logitd._backends.cpu.weights import pack

_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def blueprint(config: Config) -> Blueprint:
    config = config.with_defaults(_DEFAULTS)
    config.refuse_if_set("add_cross_attention", "pruned_heads")
    width, heads = config.count("n_embd"), config.count("n_head")
    shape = Shape(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("n_positions"),
        layers=config.count("n_layer"),
        width=width,
        inner_width=config.count("n_inner", 4 * width),
        heads=heads,
        key_value_heads=heads,
        head_size=width // heads,
    )
    activation = config.activation("activation_function")
    epsilon = config.number("layer_norm_epsilon")

    def scale(layer: int) -> float:
        by_size = 1 / math.sqrt(shape.head_size) if config.get("scale_attn_weights") else 1
        return by_size / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx") else by_size

    def build(parts: Parts) -> None:
        net, weights = parts.network, parts.weights

        def conv1d(name: str, inputs: int, outputs: int) -> _native.Matrix:
            weight = weights.take(f"{name}.weight", inputs, outputs).transpose()
            return pack([weight], weights.bias(name, outputs))

        tied = bool(config.get("tie_word_embeddings"))
        embedding, head = parts.embedding_and_head("wte", "lm_head", tied)
        x, normed, inner = parts.residual, parts.normed, parts.activated
        net.add_embedding(embedding, x, 1)
        net.add_positions(pack([weights.take("wpe.weight", shape.max_context, width)]), x)
        for layer in range(shape.layers):
            at = f"h.{layer}"
            net.add_norm(parts.layer_norm(f"{at}.ln_1", epsilon), x, normed)
            net.add_linear(conv1d(f"{at}.attn.c_attn", width, 3 * width), normed, parts.qkv)
            attention = _native.AttentionLayer(layer, scale(layer), 0, 0)
            net.add_attention(attention, NO_ROTATION, parts.qkv, parts.attended)
            net.add_linear(conv1d(f"{at}.attn.c_proj", width, width), parts.attended, x, True)
            net.add_norm(parts.layer_norm(f"{at}.ln_2", epsilon), x, normed)
            net.add_linear(conv1d(f"{at}.mlp.c_fc", width, shape.inner_width), normed, inner)
            net.add_activation(activation, inner, inner)
            net.add_linear(conv1d(f"{at}.mlp.c_proj", shape.inner_width, width), inner, x, True)
        net.add_norm(parts.layer_norm("ln_f", epsilon), x, normed)
        net.set_head(head, normed, 0)

    return Blueprint(shape, build)
