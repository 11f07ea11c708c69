"""Tiny random checkpoints of any transformers family. Making one imports torch."""

from pathlib import Path

from tests.support.tiny import EOS, VOCAB_SIZE, write_byte_level_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
}
TOKENS = {"bos_token_id": 0, "eos_token_id": EOS, "pad_token_id": 0}


def write_family(
    folder,
    model_type,
    *,
    seed=0,
    dtype="float32",
    write_tokenizer=write_byte_level_tokenizer,
    **config,
):
    """Save a model whose config is `config`, over those of `SIZES` that the family has."""
    import torch
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    config_class = CONFIG_MAPPING[model_type]
    names = {name: config_class.attribute_map.get(name, name) for name in SIZES}
    fields = config_class.__dataclass_fields__
    sizes = {names[name]: size for name, size in SIZES.items() if names[name] in fields}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config_class(**sizes | TOKENS | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += _spread(name, parameter) * torch.randn(parameter.shape)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder)
    return Path(folder)


def _spread(name, parameter):
    """Fresh weights give near-uniform attention, unit norms and zero biases, which hide bugs."""
    if parameter.ndim < 2 or "bias" in name or min(parameter.shape[-2:]) == 1:
        return 0.25
    return 1.2 / min(parameter.shape[-2:]) ** 0.5
