"""Adapters on the embedding and the head."""

import numpy as np
import pytest

import logitd
from tests.backends.family_cases import CASES
from tests.gguf.tiny import logprobs
from tests.lora.support import ECHO, OPTIONS, save_with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["embed_tokens", "lm_head"]


def adapt(folder, base, targets, **config):
    return save_with_peft(folder, base, target_modules=targets, rank_pattern={}, **config)


@pytest.mark.parametrize(
    ("family", "targets", "config"),
    [
        ("llama", ["lm_head"], {}),
        ("llama", ["embed_tokens"], {}),
        ("gemma2", [*BOTH, "q_proj"], {}),
        ("gemma3", BOTH, {}),
        ("gemma3", ["embed_tokens"], {"ensure_weight_tying": True}),
        ("granite", BOTH, {}),
        ("gpt2", ["wte", "lm_head"], {}),
        ("nemotron-h", ["embeddings", "lm_head"], {}),
        ("qwen4", BOTH, {}),
    ],
)
def test_agrees_with_peft(family, targets, config, tmp_path):
    base = CASES[family].write(tmp_path / "base")
    expected = adapt(tmp_path, base, targets, **config)
    np.testing.assert_allclose(logprobs(tmp_path), expected, atol=1e-3)
    assert np.abs(logprobs(base) - expected).max() > 0.05


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    home = tmp_path_factory.mktemp("several")
    base = CASES["llama"].write(home / "base")
    targets = {"both": BOTH, "layers": ["q_proj"], "head": ["lm_head"]}
    for rank, (name, own) in enumerate(targets.items(), 3):
        adapt(home / name, base, own, r=rank)
    return base, {name: home / name for name in targets}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_each_has_its_own_bits_among_others_and_from_the_cache(dtype, several):
    base, adapters = several
    options = OPTIONS | {"dtype": dtype}

    def scored(lm, **model):
        return lm.complete(**ECHO, **model).choices[0].logprobs.token_logprobs

    with logitd.load(base, adapter=adapters, **options) as together:
        for name, path in [*adapters.items(), (None, base)]:
            with logitd.load(path, **options) as alone:
                expected = scored(alone)
            assert [scored(together, model=name) for _ in range(2)] == [expected] * 2


def test_it_can_be_the_reference_of_a_comparison(several):
    base, adapters = several
    texts = ["The sea was calm, and the ships lay still."]
    own, other = logitd.compare(
        adapters["both"], [adapters["both"], base], texts, **OPTIONS
    ).candidates
    assert own.kl.mean == 0
    assert other.kl.mean > 1e-3
