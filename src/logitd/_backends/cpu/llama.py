"""The Llama decoder, with the switches by which its relatives differ from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitd import _native
from logitd._backends.cpu.config import Config
from logitd._backends.cpu.parts import NO_ROTATION, Blueprint, Parts, Shape
from logitd._backends.cpu.rotary import Rotation


@dataclass(frozen=True, kw_only=True)
class Llama:
    config: Config
    shape: Shape
    windows: Sequence[int]
    """For each layer; 0 is no window."""
    rotations: Sequence[Rotation | None]
    """For each layer."""
    activation: _native.Activation
    fused: bool = False
    """The checkpoint has qkv_proj and gate_up_proj."""
    head_norms: bool = False
    """Each query and key head is normalised."""
    gemma: bool = False
    """Scaled embeddings, norm weights stored less one, and a norm after each block too."""
    query_size: float | None = None
    """Stands in for the head size when scores are scaled."""
    attention_cap: float = 0
    logit_cap: float = 0

    def blueprint(self) -> Blueprint:
        return Blueprint(self.shape, self._build)

    def _norm(self, parts: Parts, name: str, size: int | None = None) -> _native.Norm:
        weight = parts.weights.take(f"{name}.weight", size or self.shape.width).floats()
        epsilon = self.config.number("rms_norm_eps")
        no_bias = np.empty(0, np.float32)
        return _native.Norm(weight + 1 if self.gemma else weight, no_bias, epsilon, False)

    def _build(self, parts: Parts) -> None:
        net, shape = parts.network, self.shape
        tied = bool(self.config.get("tie_word_embeddings"))
        embedding, head = parts.embedding_and_head("embed_tokens", "lm_head", tied)
        distinct = {id(turning): turning for turning in self.rotations if turning}
        rotaries = {key: net.add_rotation(*turning) for key, turning in distinct.items()}
        gate_and_up = net.add_buffer(2 * shape.inner_width)
        net.add_embedding(embedding, parts.residual, math.sqrt(shape.width) if self.gemma else 1)
        for layer, turning in enumerate(self.rotations):
            self._add_attention(parts, layer, rotaries.get(id(turning), NO_ROTATION))
            self._add_mlp(parts, f"layers.{layer}", gate_and_up)
        net.add_norm(self._norm(parts, "norm"), parts.residual, parts.normed)
        net.set_head(head, parts.normed, self.logit_cap)

    def _add_attention(self, parts: Parts, layer: int, rotary: int) -> None:
        net, shape, qkv = parts.network, self.shape, parts.qkv
        block, at = f"layers.{layer}", f"layers.{layer}.self_attn"
        apart = {"q": shape.query_width, "k": shape.key_width, "v": shape.key_width}
        widths = {"qkv": shape.qkv_width} if self.fused else apart
        projection = parts.linear(shape.width, {f"{at}.{n}_proj": w for n, w in widths.items()})
        net.add_norm(self._norm(parts, f"{block}.input_layernorm"), parts.residual, parts.normed)
        net.add_linear(projection, parts.normed, qkv)
        if self.head_norms:
            queries, keys = (self._norm(parts, f"{at}.{n}_norm", shape.head_size) for n in "qk")
            net.add_norm(queries, qkv, qkv, groups=shape.heads)
            net.add_norm(keys, qkv, qkv, offset=shape.query_width, groups=shape.key_value_heads)
        scale = 1 / math.sqrt(self.query_size or shape.head_size)
        attention = _native.AttentionLayer(layer, scale, self.windows[layer], self.attention_cap)
        net.add_attention(attention, rotary, qkv, parts.attended)
        output = parts.linear(shape.query_width, {f"{at}.o_proj": shape.width})
        self._add_to_residual(parts, output, parts.attended, f"{block}.post_attention_layernorm")

    def _add_mlp(self, parts: Parts, block: str, gate_and_up: int) -> None:
        net, width, inner = parts.network, self.shape.width, self.shape.inner_width
        norm = "pre_feedforward_layernorm" if self.gemma else "post_attention_layernorm"
        widths = {"gate_up": 2 * inner} if self.fused else {"gate": inner, "up": inner}
        projection = parts.linear(width, {f"{block}.mlp.{n}_proj": w for n, w in widths.items()})
        net.add_norm(self._norm(parts, f"{block}.{norm}"), parts.residual, parts.normed)
        net.add_linear(projection, parts.normed, gate_and_up)
        net.add_activation(self.activation, gate_and_up, parts.activated)
        down = parts.linear(inner, {f"{block}.mlp.down_proj": width})
        self._add_to_residual(parts, down, parts.activated, f"{block}.post_feedforward_layernorm")

    def _add_to_residual(
        self, parts: Parts, matrix: _native.Matrix, source: int, gemma_norm: str
    ) -> None:
        if self.gemma:
            parts.network.add_linear(matrix, source, parts.normed)
            norm = self._norm(parts, gemma_norm)
            parts.network.add_norm(norm, parts.normed, parts.residual, accumulate=True)
        else:
            parts.network.add_linear(matrix, source, parts.residual, accumulate=True)
