"""What version 0.1 scored and sampled. These hashes were taken from it, and never move."""

import pytest

from tests.backends.released_models import MODELS, write_released
from tests.support.bits import hashes
from tests.support.reference import GPT2, PYTHIA, SMOLLM2

TINY = {
    "llama-float32": ("eb7c4d808ba5", "5c98266593f3"),
    "llama-float16": ("77e16b27cb19", "55971e26b13d"),
    "llama-bfloat16": ("00d986096395", "931e880afb8e"),
    "llama-mixed-types": ("c26f9d10d09a", "931cbf49f96e"),
    "llama-biases": ("b9238c2a8cdf", "b3856cc38488"),
    "llama-llama3": ("002496229fda", "d83ea2a23f31"),
    "llama-yarn": ("bc179b4c1969", "08359ece4a9e"),
    "mistral": ("9b3ae686b247", "2aaf6322d21c"),
    "qwen2": ("dcb892a84c2e", "5b01a4ce8755"),
    "qwen3": ("49423dc0174c", "04a0553a82b9"),
    "phi3": ("090c8d1db233", "90d8c44e79a6"),
    "smollm3": ("dbf745dfb720", "2309d5de7298"),
    "gemma2": ("d91b2d297b9a", "14d160be3861"),
    "gemma3-text": ("ec225912062d", "ca4dca970fcb"),
    "gemma3": ("25fb10d18da5", "a45914f56f59"),
    "gpt2": ("a77ee1ce2ae0", "509b68bb6e9c"),
    "neox": ("b663e53a5dac", "17687cded328"),
    "neox-sequential": ("5cd8a30cb6bd", "47bb0db794b3"),
}
REAL = {
    SMOLLM2: ("7fa9a320f41a", "ff6d33232a43"),
    GPT2: ("883b34d0c912", "a6e7c2e2b99b"),
    PYTHIA: ("82a83cb75a5c", "aeb5370e3835"),
}


@pytest.mark.parametrize("name", MODELS)
def test_tiny_model(name, tmp_path):
    assert hashes(write_released(tmp_path, name)) == TINY[name]


@pytest.mark.parametrize("model", REAL)
def test_real_model(model):
    assert hashes(model, length=100, new_tokens=4) == REAL[model]
