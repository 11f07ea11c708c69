"""The configs of the architectures that have recurrent layers."""

from logitd._models.config import FULL, LINEAR
from logitd._models.gguf.hyperparameters import Hyperparameters, Settings

# The family orders this many rows before it meets the tensor that would refute the number.
_MOST_STATE_WIDTH = 1 << 20


def _liquid(model: Hyperparameters, model_type: str) -> Settings:
    settings = model.like_llama(model_type)
    kinds = zip(model.kinds(1), model.key_value_heads, strict=True)
    return settings | {
        "layer_types": [kind if heads else "conv" for kind, heads in kinds],
        "norm_eps": settings["rms_norm_eps"],
        "conv_L_cache": model.keys.count("shortconv.l_cache"),
    }


def lfm2(model: Hyperparameters) -> Settings:
    if model.window:
        model.keys.refuse("attention.sliding_window")
    return _liquid(model, "lfm2") | {"block_auto_adjust_ff_dim": False}


def lfm2_moe(model: Hyperparameters) -> Settings:
    return (lfm2(model) | model.sigmoid_experts()) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": model.keys.count("leading_dense_block_count", 0, least=0),
        "use_expert_bias": model.has("exp_probs_b.bias"),
        "norm_topk_prob": True,
    }


def lfm3(model: Hyperparameters) -> Settings:
    rope = model.local_and_global_rope(10_000, model.proportional_rope())
    return (_liquid(model, "lfm3") | rope) | {
        "sliding_window": model.window,
        "use_sandwich_norm": model.has("post_ffw_norm.weight"),
        "use_attention_gate": model.has("attn_gate.weight"),
    }


def _recurrent_heads(model: Hyperparameters) -> tuple[int, int, int]:
    """The heads of keys and of values, and the size of the latter."""
    keys, heads = model.keys, model.size("ssm.time_step_rank")
    if heads % (groups := keys.count("ssm.group_count")):
        keys.reject("ssm.group_count", "a divisor of ssm.time_step_rank")
    return groups, heads, keys.count("ssm.inner_size", most=_MOST_STATE_WIDTH) // heads


def granite_hybrid(model: Hyperparameters) -> Settings:
    keys, (groups, heads, size) = model.keys, _recurrent_heads(model)
    settings = model.like_granite("granitemoehybrid") | {
        "layer_types": [FULL if count else LINEAR for count in model.key_value_heads],
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "num_local_experts": 0,
        "mamba_n_heads": heads,
        "mamba_d_head": size,
        "mamba_n_groups": groups,
        "mamba_d_state": model.size("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
    }
    return settings | (model.experts() if keys.count("expert_count", 0, least=0) else {})


def nemotron_h(model: Hyperparameters) -> Settings:
    keys, (groups, heads, size) = model.keys, _recurrent_heads(model)
    inner = keys.per_layer("feed_forward_length", model.layers)
    routed = model.has("ffn_gate_inp.weight")
    kinds = [
        FULL if count else LINEAR if not width else "moe" if routed else "mlp"
        for count, width in zip(model.key_value_heads, inner, strict=True)
    ]
    has_rms = "attention.layer_norm_rms_epsilon" in keys
    settings = model.like_llama("nemotron_h", f"layer_norm{'_rms' * has_rms}_epsilon")
    settings |= {
        "layers_block_type": kinds,
        "layer_norm_epsilon": settings["rms_norm_eps"],
        "intermediate_size": max(inner),
        "mamba_num_heads": heads,
        "mamba_head_dim": size,
        "n_groups": groups,
        "ssm_state_size": model.size("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
    }
    if routed:
        settings |= model.sigmoid_experts() | {
            "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.count("moe_latent_size", 0, least=0),
        }
    return settings


def qwen3_5(model: Hyperparameters) -> Settings:
    keys, (groups, heads, size) = model.keys, _recurrent_heads(model)
    settings = model.like_llama("qwen3_5_text") | {
        "partial_rotary_factor": 1,
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": groups,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": size,
        "linear_value_heads_tiled": keys.flag("ssm.v_head_reordered", True),
    }
    if (key := "attention.recurrent_layers") in keys:
        recurrent = keys.per_layer(key, model.layers)
        settings["layer_types"] = [LINEAR if each else FULL for each in recurrent]
    return settings


def qwen3_5_moe(model: Hyperparameters) -> Settings:
    return (qwen3_5(model) | model.experts()) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": model.keys.count("expert_shared_feed_forward_length"),
    }


def qwen3_next(model: Hyperparameters) -> Settings:
    return qwen3_5_moe(model) | {"model_type": "qwen3_next", "linear_value_heads_tiled": False}


def _ngram_embeddings(model: Hyperparameters) -> Settings:
    keys = model.keys.below("ple")
    longest, hashes = keys.count("ngram_size", least=2), keys.count("heads_per_ngram")
    count, (layer,) = (longest - 1) * hashes, keys.integers("layers", 1)
    if not 0 <= layer < model.layers:
        keys.reject("layers", "one of the model's layers")
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": longest,
        "heads_per_ngram": hashes,
        "ple_embed_dim": count * model.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("conv_kernel"),
        "ple_boundary": keys.count("eos_token_id", least=0),
        "ple_constants": {
            "layer_multipliers": keys.integers("layer_multipliers", longest),
            "ngram_heads_vocab_sizes": keys.integers("head_vocab_sizes", count),
            "ngram_heads_offsets": keys.integers("head_offsets", count),
        },
    }


def qwen4(model: Hyperparameters) -> Settings:
    keys = model.keys
    blocks = set(keys.per_layer("attention.compress_ratios", model.layers)) - {0}
    if len(blocks) != 1:
        keys.refuse("attention.compress_ratios")
    return (qwen3_5_moe(model) | (_ngram_embeddings(model) if "ple.layers" in keys else {})) | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": model.size("attention.indexer.head_count"),
        "indexer_head_dim": model.size("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": blocks.pop(),
    }
