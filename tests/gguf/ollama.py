"""Writes tiny checkpoints as Ollama's converter wrote the files that it publishes.

Each function takes a checkpoint's config and tensors, and returns the architecture's name, its own
keys and the tensors. Matrices stay in float32, so that a comparison can be close.
"""

import json
import re

import numpy as np
from safetensors.numpy import load_file

from tests.gguf.tiny import byte_level_keys, write_gguf

NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
POST_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
TOWERS = {
    name: np.ones((2, 3), np.float32)
    for name in ("v.blk.0.attn_q.weight", "a.blk.0.ln1.weight", "mm.input_projection.weight")
}


def renamed(tensors, names):
    names = NAMES | names
    parts = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return {re.sub(parts, lambda m: names[m[0]], name): each for name, each in tensors.items()}


def plus_one(tensors):
    shifted = re.compile(r".*(?<!ssm)_norm\.weight")
    return {name: each + 1 if shifted.fullmatch(name) else each for name, each in tensors.items()}


def pairs_adjacent(tensors, size):
    def permuted(rows):
        return rows.reshape(-1, 2, size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    turned = ("attn_q.weight", "attn_k.weight")
    return {n: permuted(each) if n.endswith(turned) else each for n, each in tensors.items()}


def stacked_experts(tensors):
    stacks = {}
    for name in sorted(tensors):
        if match := re.fullmatch(r"(.*)mlp\.experts\.\d\.(\w+)_proj\.weight", name):
            stacks.setdefault(f"{match[1]}ffn_{match[2]}_exps.weight", []).append(tensors.pop(name))
    return tensors | {name: np.stack(each) for name, each in stacks.items()}


def windows(config):
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": ["sliding" in kind for kind in config["layer_types"]],
    }


def gemma3_text(config, tensors):
    rope = config["rope_parameters"]
    keys = {
        "attention.sliding_window": config["sliding_window"],
        "final_logit_softcapping": config["final_logit_softcapping"] or 30.0,
        "rope.global.freq_base": rope["full_attention"]["rope_theta"],
        "rope.local.freq_base": rope["sliding_attention"]["rope_theta"],
    }
    return "gemma3", keys, plus_one(renamed(tensors, POST_NORMS))


def gemma3_with_vision(config, tensors):
    keys = {
        "attention.layer_norm_rms_epsilon": None,
        "attention.sliding_window": config["sliding_window"],
        "mm.tokens_per_image": 256,
    }
    return "gemma3", keys, plus_one(renamed(tensors, POST_NORMS)) | TOWERS


def gemma4(config, tensors):
    layers = range(config["num_hidden_layers"])
    own = [config | config["per_layer_config"].get(str(layer), {}) for layer in layers]
    size, rope = own[-1]["head_dim"], config["rope_parameters"]
    first_wide = len(layers) - config["num_kv_shared_layers"]
    keys = windows(config) | {
        "feed_forward_length": [config["intermediate_size"] << (i >= first_wide) for i in layers],
        "attention.head_count_kv": [each["num_key_value_heads"] for each in own],
        "attention.key_length": size,
        "attention.key_length_swa": config["head_dim"],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["top_k_experts"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.dimension_count": size,
        "rope.freq_base": rope["full_attention"]["rope_theta"],
        "rope.freq_base_swa": rope["sliding_attention"]["rope_theta"],
    }
    names = POST_NORMS | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.": "ffn_gate_inp.",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "layer_scalar": "layer_output_scale.weight",
    }
    divisors = np.where(np.arange(size // 2) < size // 8, 1, 1e30).astype(np.float32)
    return "gemma4", keys, renamed(tensors, names) | TOWERS | {"rope_freqs.weight": divisors}


def gpt_oss_joined(config, tensors):
    """The gate and `up` are still one tensor, with their rows in turns."""
    rope = config["rope_parameters"]
    keys = {
        "attention.sliding_window": config["sliding_window"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }
    names = {
        "self_attn.o_proj": "attn_out",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
        **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
        **{f"mlp.experts.{part}_proj_": f"ffn_{part}_exps." for part in ("gate_up", "down")},
    }
    tensors = {n: each.swapaxes(1, 2) if each.ndim == 3 else each for n, each in tensors.items()}
    return "gptoss", keys, renamed(tensors, names)


def gpt_oss(config, tensors):
    name, keys, tensors = gpt_oss_joined(config, tensors)
    for joined in [each for each in tensors if "gate_up" in each]:
        both = tensors.pop(joined)
        tensors[joined.replace("gate_up", "gate")] = both[:, 0::2]
        tensors[joined.replace("gate_up", "up")] = both[:, 1::2]
    return name, keys, tensors


def lfm2(config, tensors):
    """Its feed-forward length is the config's, which the model goes on to adjust."""
    heads = [config["num_key_value_heads"] * (kind != "conv") for kind in config["layer_types"]]
    keys = {
        "attention.head_count_kv": heads,
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }
    names = {
        "model.embedding_norm": "output_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        **{f"feed_forward.w{i}": f"ffn_{part}" for i, part in enumerate(("gate", "down", "up"), 1)},
    }
    return "lfm2", keys, {n: each.squeeze() for n, each in renamed(tensors, names).items()}


def llama(config, tensors):
    keys = {
        "attention.head_dim": config["head_dim"],
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
    }
    return "llama", keys, pairs_adjacent(renamed(tensors, {}), config["head_dim"])


def mistral3(config, tensors):
    rope = config["rope_parameters"]
    copied = "beta_fast", "beta_slow", "factor"
    keys = {f"rope.scaling.{key}": rope.get(key, 0.0) for key in copied} | {
        "rope.dimension_count": config["hidden_size"] // config["num_hidden_layers"],
        "rope.scaling.type": rope["rope_type"].replace("default", ""),
        "rope.scaling.mscale": rope.get("mscale"),
        "rope.scaling.mscale_all_dim": rope.get("mscale_all_dim"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling_beta": rope.get("llama_4_scaling_beta"),
        "vision.block_count": 1,
    }
    return "mistral3", keys, pairs_adjacent(renamed(tensors, {}), config["head_dim"]) | TOWERS


def olmo3(config, tensors):
    rope = config["rope_parameters"]["full_attention"]
    keys = windows(config) | {
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.attn_factor": rope["attention_factor"],
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.type": rope["rope_type"],
    }
    return "olmo3", keys, renamed(tensors, POST_NORMS)


def qwen3_moe(config, tensors):
    keys = {
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "norm_top_k_prob": config["norm_topk_prob"],
    }
    return "qwen3moe", keys, renamed(stacked_experts(tensors), {"mlp.gate.": "ffn_gate_inp."})


def qwen3_5(config, tensors):
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    attends = [kind == "full_attention" for kind in config["layer_types"]]
    keys = {
        "attention.head_count_kv": [config["num_key_value_heads"] * each for each in attends],
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "rope.dimension_count": config["head_dim"] // 4,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.group_count": groups,
        "ssm.inner_size": values,
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.time_step_rank": heads,
        "ssm.v_head_reordered": True,
    }
    linear = {
        "in_proj_qkv": "attn_qkv",
        "in_proj_z": "attn_gate",
        "out_proj": "ssm_out",
        "in_proj_a": "ssm_alpha",
        "in_proj_b": "ssm_beta",
        "conv1d": "ssm_conv1d",
        "dt_bias": "ssm_dt",
        "A_log": "ssm_a",
        "norm": "ssm_norm",
    }
    names = POST_NORMS | {f"linear_attn.{theirs}": name for theirs, name in linear.items()}
    names |= {f"mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")}
    names |= {"mlp.gate.": "ffn_gate_inp.", "mlp.shared_expert_gate": "ffn_gate_inp_shexp"}

    def tiled(rows):
        """The value heads come last. Those of one key head go from neighbours to strided."""
        count = min(len(rows), values)
        order = np.arange(count).reshape(groups, heads // groups, -1).swapaxes(0, 1).ravel()
        return np.concatenate([rows[:-count], rows[-count:][order]])

    tensors = plus_one(renamed(stacked_experts(tensors), names))
    for name, each in tensors.items():
        if name.endswith("ssm_out.weight"):
            tensors[name] = tiled(each.T).T
        elif name.split(".")[2:3] in [[part] for part in linear.values() if part != "ssm_norm"]:
            tensors[name] = tiled(-np.exp(each) if name.endswith("ssm_a") else each.squeeze())
    draft = {"mtp.fc.weight": np.ones((2, 3), np.float32)}
    return "qwen35moe" if "num_experts" in config else "qwen35", keys, tensors | TOWERS | draft


def write(converter, folder, path, changes=None):
    config = json.loads((folder / "config.json").read_text())
    name, own, tensors = converter(config, load_file(folder / "model.safetensors"))
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps"),
        "rope.freq_base": config["rope_parameters"].get("rope_theta"),
    }
    keys = {f"{name}.{key}": value for key, value in (keys | own).items()} | tokenizer_keys(folder)
    return write_gguf(path, keys | (changes or {}), tensors, name)


def tokenizer_keys(folder):
    keys = byte_level_keys(folder)
    return keys | {
        "tokenizer.ggml.scores": [float(i) for i in range(len(keys["tokenizer.ggml.tokens"]))],
        "tokenizer.ggml.add_bos_token": False,
    }
