"""Tiny random checkpoints with other heads, as their own libraries save them."""

import json
from pathlib import Path

import numpy as np
import pytest

import logitd
from tests.backends.family_cases import CASES
from tests.support.families import _spread, tiny_config
from tests.support.tiny import write_byte_level_tokenizer

DTYPES = "float32", "bfloat16", "int16", "int8"
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TEXTS = [
    "The lighthouse keeper counted the ships that passed in the night.",
    "The lighthouse keeper slept.",
    "Is the sea calm? 雨",
    "no",
]


def load(model, **options):
    return logitd.load(model, **{"backend": "cpu", "threads": 1, "cache_memory": "32MB"} | options)


def refusal(call, *arguments, **keywords):
    with pytest.raises(logitd.RequestError) as caught:
        call(*arguments, **keywords)
    return caught.value


def randomised(make, config):
    import torch

    torch.manual_seed(0)
    model = make(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += _spread(name, parameter) * torch.randn(parameter.shape)
    return model.eval()


def config_of(case, **settings):
    return tiny_config(CASES[case].model_type, **CASES[case].config | settings)


def with_answers(folder, **options):
    """A tokenizer that has `no` beside `yes`, in place of its last token."""
    write_byte_level_tokenizer(folder, **options)
    saved = json.loads((folder / "tokenizer.json").read_text())
    model = saved["model"]
    model["vocab"]["no"] = model["vocab"].pop("".join(model["merges"].pop()))
    model["merges"].append(["n", "o"])
    write_json(folder / "tokenizer.json", saved)


def write_with(auto, folder, case="qwen3", tokenizer=write_byte_level_tokenizer, **settings):
    """Saves a family in the class of transformers that `auto` names."""
    import transformers

    make = getattr(transformers, auto).from_config
    randomised(make, config_of(case, **settings)).save_pretrained(folder)
    tokenizer(folder)
    return Path(folder)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def assert_near(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)
