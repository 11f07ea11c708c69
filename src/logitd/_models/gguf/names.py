"""Each architecture's tensors: llama.cpp's name, and the one that the family asks for.

A name with no `.weight` or `.bias` stands for both. In an expert's, `{}` is its number.
"""

from collections.abc import Mapping
from typing import NamedTuple

_OUTER = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}


class TensorLayout(NamedTuple):
    names: Mapping[str, str]
    """Within a layer."""
    outer: Mapping[str, str] = _OUTER
    layers: str = "layers"
    pairs_adjacent: bool = False
    """The rows that RoPE turns together are neighbours, and not half a head apart."""
    zero_centred: bool = False
    """The converter added one to the norms' weights."""
    fused: bool = False
    """The family takes queries, keys and values as one tensor."""
    qkv_by_head: bool = False
    """And takes them head by head."""
    gated_queries: bool = False
    transposed: bool = False


def _mlp(name: str, kind: str = "") -> dict[str, str]:
    return {f"ffn_{part}{kind}": f"{name}.{part}_proj" for part in ("gate", "up", "down")}


def _experts(name: str, router: str) -> dict[str, str]:
    return _mlp(f"{name}experts.{{}}", "_exps") | {"ffn_gate_inp": name + router}


_ATTENTION = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
}
_LLAMA = _ATTENTION | _mlp("mlp") | {"ffn_norm": "post_attention_layernorm"}
_POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA = _LLAMA | _POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA,
    **_experts("", "router.proj"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA4_OUTER = _OUTER | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_GPT2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT2_OUTER = _OUTER | {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
_GPT_OSS = {
    **_ATTENTION,
    **_POST_NORMS,
    **_experts("mlp.", "router"),
    "attn_sinks.weight": "self_attn.sinks",
}
_GRANITE = _LLAMA | _experts("block_sparse_moe.", "router.layer")
_LFM2 = {
    **_ATTENTION,
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}
_LFM2_OUTER = _OUTER | dict.fromkeys(("token_embd_norm", "output_norm"), "embedding_norm")
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_NEOX = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "attention.query_key_value",
    "attn_output": "attention.dense",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}
_NEOX_OUTER = _OUTER | {"token_embd": "embed_in", "output_norm": "final_layer_norm"}
_PHI3 = _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN3_5 = {
    **_LLAMA,
    **_POST_NORMS,
    **_experts("mlp.", "gate"),
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}

LAYOUTS = {
    "gemma2": TensorLayout(_GEMMA, zero_centred=True),
    "gemma3": TensorLayout(_GEMMA, zero_centred=True),
    "gemma4": TensorLayout(_GEMMA4, _GEMMA4_OUTER),
    "gpt-oss": TensorLayout(_GPT_OSS),
    "gpt2": TensorLayout(_GPT2, _GPT2_OUTER, "h", fused=True, transposed=True),
    "gptneox": TensorLayout(_NEOX, _NEOX_OUTER, fused=True, qkv_by_head=True),
    "granite": TensorLayout(_GRANITE, pairs_adjacent=True),
    "granitemoe": TensorLayout(_GRANITE, pairs_adjacent=True),
    "lfm2": TensorLayout(_LFM2, _LFM2_OUTER),
    "llama": TensorLayout(_LLAMA | _MIXTRAL, pairs_adjacent=True),
    "mistral3": TensorLayout(_LLAMA, pairs_adjacent=True),
    "olmo2": TensorLayout(_LLAMA | _POST_NORMS),
    "phi3": TensorLayout(_PHI3, fused=True),
    "qwen2": TensorLayout(_LLAMA),
    "qwen3": TensorLayout(_LLAMA),
    "qwen35": TensorLayout(_QWEN3_5, zero_centred=True, gated_queries=True),
    "qwen35moe": TensorLayout(_QWEN3_5, zero_centred=True, gated_queries=True),
    "qwen3moe": TensorLayout(_LLAMA | _experts("mlp.", "gate")),
    "smollm3": TensorLayout(_LLAMA, pairs_adjacent=True),
}
