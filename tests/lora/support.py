"""Adapters written with NumPy alone, and by PEFT, which is the reference."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.engine import random_ids
from tests.support.reference import reference_model
from tests.support.tiny import _noise

OPTIONS = {"backend": "cpu", "threads": 1, "cache_memory": "8MB"}
PROMPT = random_ids(60).tolist()
ECHO = {"prompt": PROMPT, "add_bos": False, "echo": True, "max_tokens": 0, "logprobs": 0}
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def write_adapter(folder, base, *, rank=3, only="_proj", tensors=None, **config):
    """On each matrix of `base` with `only` in its name. A tensor that is None is left out."""
    factors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if only in name and weight.ndim == 2:
            module = "base_model.model." + name.removesuffix(".weight")
            for side, shape in ("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank)):
                factors[f"{module}.lora_{side}.weight"] = 0.1 * _noise(name + side, shape, rank)
    factors = {name: t for name, t in (factors | (tensors or {})).items() if t is not None}
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": rank, "lora_alpha": 7}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


def save_with_peft(folder, base, *, save_embedding_layers="auto", **config):
    """On every linear layer but the head. Returns PEFT's logprobs, once it has read it back."""
    import peft
    import torch
    from transformers.pytorch_utils import Conv1D

    model = reference_model.__wrapped__(base)
    is_text = not hasattr(model.config, "text_config")
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and (is_text or "language_model" in name)
        and not name.endswith("mixer.out_proj")  # PEFT refuses Nemotron's
    ]
    settings = {
        "task_type": "CAUSAL_LM",
        "target_modules": linear,
        "fan_in_fan_out": model.config.model_type == "gpt2",
        "r": 5,
        "lora_alpha": 3,
        # Both patterns fit the first layer, where the first of them must win.
        "rank_pattern": {f"^{linear[0]}": 19, linear[0].rpartition(".")[2]: 1},
        "alpha_pattern": {r"1\.\w+\.\w+": 1.5},
    }
    torch.manual_seed(0)
    lora = peft.LoraConfig(init_lora_weights=False, **settings | config)
    tuned = peft.get_peft_model(model, lora)
    tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return peft_logprobs(folder, base)


def peft_logprobs(folder, base):
    import peft

    return torch_logprobs(peft.PeftModel.from_pretrained(reference_model.__wrapped__(base), folder))


def torch_logprobs(model):
    import torch

    with torch.inference_mode():
        rows = model.eval()(torch.tensor([PROMPT])).logits[0].log_softmax(-1).numpy()
    return rows[np.arange(len(PROMPT) - 1), PROMPT[1:]]


def logprobs_in(reply):
    return reply.choices[0].logprobs.token_logprobs[1:]
