"""Tiny checkpoints of each family that version 0.1 ran.

Their names, shapes, configs and weights are all spelled out here, so that no upgrade of a library
can move the hashes that rest on them. Never edit a model: add another.
"""

import json
import zlib

import numpy as np

from tests.support.tiny import write_byte_level_tokenizer

# The MLP's second product is deeper than one chain of 768, and no size is a whole panel.
VOCAB, CONTEXT, LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD = 420, 512, 2, 40, 801, 4, 2, 10
CONFIG = {
    "vocab_size": VOCAB,
    "max_position_embeddings": CONTEXT,
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "eos_token_id": 2,
}
KEYS = KV_HEADS * HEAD


def _weights(**shapes):
    return {f"{name.replace('__', '.')}.weight": shape for name, shape in shapes.items()}


def _biases(weights, axis=0):
    return {name.replace(".weight", ".bias"): (shape[axis],) for name, shape in weights.items()}


def _model(ends, prefix, layer):
    return ends | {f"{prefix}.{i}.{name}": layer[name] for i in range(LAYERS) for name in layer}


def _decoder(layer, *, tied=False):
    ends = _weights(embed_tokens=(VOCAB, WIDTH), norm=(WIDTH,))
    shared = _weights(
        input_layernorm=(WIDTH,),
        post_attention_layernorm=(WIDTH,),
        self_attn__o_proj=(WIDTH, WIDTH),
        mlp__down_proj=(WIDTH, INNER),
    )
    head = {} if tied else _weights(lm_head=(VOCAB, WIDTH))
    return _model(ends | head, "layers", shared | layer)


QKV = _weights(
    self_attn__q_proj=(WIDTH, WIDTH),
    self_attn__k_proj=(KEYS, WIDTH),
    self_attn__v_proj=(KEYS, WIDTH),
)
PLAIN = QKV | _weights(mlp__gate_proj=(INNER, WIDTH), mlp__up_proj=(INNER, WIDTH))
FUSED = _weights(
    self_attn__qkv_proj=(WIDTH + 2 * KEYS, WIDTH), mlp__gate_up_proj=(2 * INNER, WIDTH)
)
HEAD_NORMS = _weights(self_attn__q_norm=(HEAD,), self_attn__k_norm=(HEAD,))
GEMMA = PLAIN | _weights(pre_feedforward_layernorm=(WIDTH,), post_feedforward_layernorm=(WIDTH,))
LLAMA = _decoder(PLAIN)

GPT2_LAYER = _weights(
    ln_1=(WIDTH,),
    ln_2=(WIDTH,),
    attn__c_attn=(WIDTH, 3 * WIDTH),
    attn__c_proj=(WIDTH, WIDTH),
    mlp__c_fc=(WIDTH, INNER),
    mlp__c_proj=(INNER, WIDTH),
)
GPT2_ENDS = _weights(wte=(VOCAB, WIDTH), wpe=(CONTEXT, WIDTH), ln_f=(WIDTH,))
GPT2 = _model(GPT2_ENDS | {"ln_f.bias": (WIDTH,)}, "h", GPT2_LAYER | _biases(GPT2_LAYER, -1))
GPT2_SIZES = {"n_positions": CONTEXT, "n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS}

NEOX_LAYER = _weights(
    input_layernorm=(WIDTH,),
    post_attention_layernorm=(WIDTH,),
    attention__query_key_value=(3 * WIDTH, WIDTH),
    attention__dense=(WIDTH, WIDTH),
    mlp__dense_h_to_4h=(INNER, WIDTH),
    mlp__dense_4h_to_h=(WIDTH, INNER),
)
NEOX_ENDS = _weights(embed_in=(VOCAB, WIDTH), embed_out=(VOCAB, WIDTH), final_layer_norm=(WIDTH,))
NEOX = _model(
    NEOX_ENDS | {"final_layer_norm.bias": (WIDTH,)}, "layers", NEOX_LAYER | _biases(NEOX_LAYER)
)

WINDOW = {"sliding_window": 37}
SOME_WINDOWS = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = TRAINED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 3.0}
GEMMA3 = WINDOW | {"query_pre_attn_scalar": 12, "sliding_window_pattern": 2, "rope_scaling": LINEAR}
GEMMA3_SHAPES = _decoder(GEMMA | HEAD_NORMS, tied=True)
CAPS = {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 2, "final_logit_softcapping": 5}

# The `model_type`, the rest of the config, the tensors' shapes and their type.
MODELS = {
    "llama-float32": ("llama", {}, LLAMA, "F32"),
    "llama-float16": ("llama", {}, LLAMA, "F16"),
    "llama-bfloat16": ("llama", {}, LLAMA, "BF16"),
    "llama-mixed-types": ("llama", {}, LLAMA, "mixed"),
    "llama-biases": ("llama", {"hidden_act": "relu"}, _decoder(PLAIN | _biases(PLAIN)), "F32"),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3}, LLAMA, "BF16"),
    "llama-yarn": ("llama", {"rope_scaling": TRAINED | {"rope_type": "yarn"}}, LLAMA, "BF16"),
    "mistral": ("mistral", WINDOW, LLAMA, "BF16"),
    "qwen2": ("qwen2", SOME_WINDOWS, _decoder(PLAIN | _biases(QKV)), "BF16"),
    "qwen3": ("qwen3", {}, _decoder(PLAIN | HEAD_NORMS), "BF16"),
    "phi3": ("phi3", WINDOW | {"partial_rotary_factor": 0.6}, _decoder(FUSED), "BF16"),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, _decoder(PLAIN, tied=True), "BF16"),
    "gemma2": ("gemma2", WINDOW | CAPS, _decoder(GEMMA, tied=True), "BF16"),
    "gemma3-text": ("gemma3_text", GEMMA3, GEMMA3_SHAPES, "BF16"),
    "gemma3": ("gemma3", {"text_config": CONFIG | GEMMA3}, GEMMA3_SHAPES, "F32"),
    "gpt2": ("gpt2", GPT2_SIZES | {"n_inner": INNER}, GPT2, "F32"),
    "neox": ("gpt_neox", {"rotary_pct": 0.4}, NEOX, "F16"),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False}, NEOX, "F16"),
}


def _stored(name, shape, dtype):
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(int(np.prod(shape)))
    values = ((bits >> 40).astype("<f4") / 2**23 - 1) / (16 if shape == (WIDTH, INNER) else 4)
    values += len(shape) == 1 and name.endswith("weight")
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype("<f2" if dtype == "F16" else "<f4").tobytes()


def write_released(folder, name):
    model_type, config, shapes, dtype = MODELS[name]
    header, data = {}, b""
    for index, (tensor, shape) in enumerate(sorted(shapes.items())):
        kind = ("F32", "F16", "BF16")[index % 3] if dtype == "mixed" else dtype
        start, data = len(data), data + _stored(tensor, shape, kind)
        header[tensor] = {"dtype": kind, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    write_byte_level_tokenizer(folder)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(CONFIG | config | {"model_type": model_type}))
    return folder
