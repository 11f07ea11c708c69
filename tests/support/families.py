"""Tiny random checkpoints of any transformers family. Making one imports torch."""

import copy
import json
import math
from pathlib import Path

from logitd._check.families import SIZES
from tests.support.tiny import EOS, _noise, write_byte_level_tokenizer

TOKENS = {"bos_token_id": 0, "eos_token_id": EOS, "pad_token_id": 0}


def tiny_config(model_type, **config):
    """`config`, over those of `SIZES` that the family has."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    names = {name: config_class.attribute_map.get(name, name) for name in SIZES}
    fields = config_class.__dataclass_fields__
    sizes = {names[name]: size for name, size in SIZES.items() if names[name] in fields}
    # transformers edits nested settings in place.
    return config_class(**sizes | TOKENS | copy.deepcopy(config))


def write_family(
    folder,
    model_type,
    *,
    seed=0,
    dtype="float32",
    write_tokenizer=write_byte_level_tokenizer,
    **config,
):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(seed)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    model = auto.from_config(tiny_config(model_type, **config))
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
    return 1.2 / math.sqrt(min(parameter.shape[-2:]))


def fix_weights(folder):
    """Replaces the weights by ones that depend on their names alone, and on no library."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            continue
        values = _noise(name, tensor.shape, 0) * (1.5 * _spread(name, tensor))
        is_factor = tensor.ndim == 1 and not name.endswith(("bias", "A_log"))
        tensors[name] = torch.tensor(values + is_factor).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def edit_config(folder, drop=(), **values):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | values))
