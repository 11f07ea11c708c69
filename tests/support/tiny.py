"""Tiny random models and tokenizers, made on the spot."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = """
The lighthouse keeper counted the ships that passed in the night, and wrote the number in a book.
When the weather was bad there were none, and then he wrote about the weather instead. The answer
is no, said the keeper, when they asked whether the light could rest. It is not a thing that rests.
A question about billing went to the harbour office, and a billing dispute went to the court.
Is the sea calm? Answer 0 or 1. Yes, the sea is calm, and the quick brown fox sleeps on the pier.
{"ok": "yes", "name": "keeper", "age": 61, "tags": ["light", "sea"], "awake": true, "boat": null}
user assistant system: hello there, how are you today? I am well, thank you. 2024 1999 3.14 100
"""
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB_SIZE = 420
EOS = 2


def write_byte_level_tokenizer(folder, *, adds_bos=False, chat_template=CHAT_TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "chat_template": chat_template,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def _noise(name, shape, seed):
    """Values in [-1, 1) from integer arithmetic alone, so every machine makes the same ones."""
    bits = np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw(int(np.prod(shape)))
    return ((bits >> 48).astype(np.float32) / 32768 - 1).reshape(shape)


def write_llama(folder, *, seed=0, write_tokenizer=write_byte_level_tokenizer, **overrides):
    """A Llama checkpoint that transformers also loads. Making it does not import torch."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": EOS,
    } | overrides
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {
        "model.embed_tokens": (vocab, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocab, hidden),
    }
    layer_shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    tensors = {
        f"{name}.weight": _noise(name, shape, seed) * np.float32(0.375) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    folder = Path(folder)
    write_tokenizer(folder)
    save_file(tensors, str(folder / "model.safetensors"), metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
