"""Each architecture's tensors: llama.cpp's name, and the one that the family asks for.

A name with no `.weight` or `.bias` stands for both. In an expert's, `{}` is its number. The pieces
of a layer that the converter took apart end in `.0` and `.1`.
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


def _numbered_experts(name: str) -> dict[str, str]:
    parts = {"gate": "w1", "down": "w2", "up": "w3"}
    experts = {f"ffn_{part}_exps": f"{name}.experts.{{}}.{w}" for part, w in parts.items()}
    return experts | {"ffn_gate_inp": f"{name}.gate"}


def _mamba(name: str) -> dict[str, str]:
    parts = {"in": "in_proj", "out": "out_proj", "a": "A_log", "d": "D", "dt.bias": "dt_bias"}
    parts |= {"conv1d": "conv1d", "norm": "norm"}
    return {f"ssm_{theirs}": f"{name}.{ours}" for theirs, ours in parts.items()}


def _hyper_connection(theirs: str, ours: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts |= {"inject": "block_inject_weight"} if theirs.startswith("hc_") else {}
    return {f"{theirs}_{part}": f"{ours}.{name}" for part, name in parts.items()}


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
_GLM4_MOE = {
    **_LLAMA,
    **_POST_NORMS,
    **_experts("mlp.", "gate"),
    **_mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_DEEPSEEK = {
    **_GLM4_MOE,
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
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
_GRANITE_SHARED = {"gate": "input_linear.0", "up": "input_linear.1", "down": "output_linear"}
_GRANITE_HYBRID = (_GRANITE | _mamba("mamba")) | {
    f"ffn_{theirs}{kind}": f"shared_mlp.{ours}"
    for theirs, ours in _GRANITE_SHARED.items()
    for kind in ("", "_shexp")
}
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
_LFM2_MOE = (
    _LFM2 | _numbered_experts("feed_forward") | {"exp_probs_b.bias": "feed_forward.expert_bias"}
)
_LFM3 = (_LFM2 | _ATTENTION) | {
    "attn_norm": "operator_norm",
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_NEMOTRON = {
    **{theirs: ours.replace("self_attn", "mixer") for theirs, ours in _ATTENTION.items()},
    **_mamba("mixer"),
    **_mlp("mixer"),
    **_mlp("mixer.shared_experts", "_shexp"),
    **_experts("mixer.", "gate"),
    "attn_norm": "norm",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_NEMOTRON_OUTER = _OUTER | {"token_embd": "embeddings", "output_norm": "norm_f"}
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
    **_mamba("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
}
_QWEN3_NEXT = _QWEN3_5 | {
    "attn_qkv": "linear_attn.in_proj_qkvz.0",
    "attn_gate": "linear_attn.in_proj_qkvz.1",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
}
_QWEN4 = {
    **_QWEN3_5,
    **_hyper_connection("hc_attn", "attn_hyper_connection"),
    **_hyper_connection("hc_ffn", "mlp_hyper_connection"),
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    "indexer.q_proj": "self_attn.indexer.index_qk_proj.0",
    "indexer.k_proj": "self_attn.indexer.index_qk_proj.1",
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    "per_layer_token_embd": "ple.ple_embedding.ngram_embedding",
    "per_layer_token_embd.scale": "ple.ple_embedding.ngram_embedding.weight_scale",
}
_QWEN4_OUTER = _OUTER | _hyper_connection("output_hc", "hyper_connection_mixer")
_QWEN3_MOE = _LLAMA | _experts("mlp.", "gate")

LAYOUTS = {
    "deepseek2": TensorLayout(_DEEPSEEK),
    "gemma2": TensorLayout(_GEMMA, zero_centred=True),
    "gemma3": TensorLayout(_GEMMA, zero_centred=True),
    "gemma4": TensorLayout(_GEMMA4, _GEMMA4_OUTER),
    "glm4moe": TensorLayout(_GLM4_MOE),
    "gpt-oss": TensorLayout(_GPT_OSS),
    "gpt2": TensorLayout(_GPT2, _GPT2_OUTER, "h", fused=True, transposed=True),
    "gptneox": TensorLayout(_NEOX, _NEOX_OUTER, fused=True, qkv_by_head=True),
    "granite": TensorLayout(_GRANITE, pairs_adjacent=True),
    "granitehybrid": TensorLayout(_GRANITE_HYBRID, pairs_adjacent=True),
    "granitemoe": TensorLayout(_GRANITE, pairs_adjacent=True),
    "lfm2": TensorLayout(_LFM2, _LFM2_OUTER),
    "lfm2moe": TensorLayout(_LFM2_MOE, _LFM2_OUTER),
    "lfm3": TensorLayout(_LFM3, _LFM2_OUTER),
    "llama": TensorLayout(_LLAMA | _numbered_experts("block_sparse_moe"), pairs_adjacent=True),
    "mistral3": TensorLayout(_LLAMA, pairs_adjacent=True),
    "nemotron_h": TensorLayout(_NEMOTRON, _NEMOTRON_OUTER, pairs_adjacent=True),
    "nemotron_h_moe": TensorLayout(_NEMOTRON, _NEMOTRON_OUTER, pairs_adjacent=True),
    "olmo2": TensorLayout(_LLAMA | _POST_NORMS),
    "phi3": TensorLayout(_PHI3, fused=True),
    "qwen2": TensorLayout(_LLAMA),
    "qwen3": TensorLayout(_LLAMA),
    "qwen35": TensorLayout(_QWEN3_5, zero_centred=True, gated_queries=True),
    "qwen35moe": TensorLayout(_QWEN3_5, zero_centred=True, gated_queries=True),
    "qwen3moe": TensorLayout(_QWEN3_MOE),
    "qwen3next": TensorLayout(_QWEN3_NEXT, zero_centred=True, gated_queries=True),
    "qwen3vl": TensorLayout(_LLAMA),
    "qwen3vlmoe": TensorLayout(_QWEN3_MOE),
    "qwen4exp": TensorLayout(_QWEN4, _QWEN4_OUTER, zero_centred=True, gated_queries=True),
    "smollm3": TensorLayout(_LLAMA, pairs_adjacent=True),
}
