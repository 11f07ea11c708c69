"""An adapter computes what PEFT does, with the same bits whatever shares its batch."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import logitd
from logitd._backends.select import open_backend
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.group import Group
from logitd._engine.jobs.sample import SampleJob
from logitd._engine.jobs.score import ScoreJob
from logitd._engine.namespace import Namespace
from logitd._models.loading.adapter import Adapter
from logitd._models.loading.locate import locate
from tests.backends.family_cases import CASES
from tests.backends.test_family_options import MULTIMODAL, write_multimodal
from tests.gguf import converter
from tests.gguf.conftest import llama_cpp  # noqa: F401
from tests.gguf.tiny import convert, logprobs, refusal
from tests.lora.support import ECHO, OPTIONS, logprobs_in, save_with_peft, write_adapter
from tests.support.engine import bits, by_choice, ids, random_ids, running_engine, tokenizer_of
from tests.support.families import edit_config

# Between them: separate, transposed, interleaved and recurrent projections.
QUICK = ("llama", "gpt2", "neox", "qwen3.5")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name: CASES[name].write(tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "rslora"),
    [("llama", False)]
    + [pytest.param(name, True, marks=() if name in QUICK else pytest.mark.slow) for name in CASES],
)
def test_an_adapter_agrees_with_peft(name, rslora, family, tmp_path):
    # On reading Qwen3-Next's adapter back, PEFT takes its MLPs' names for the routed experts'.
    some = {"target_modules": r".*(attn\.\w*proj\w*|_gate)"} if name == "qwen3-next" else {}
    expected = save_with_peft(tmp_path, family(name), use_rslora=rslora, **some)
    np.testing.assert_allclose(logprobs(tmp_path), expected, atol=1e-3)
    assert np.abs(logprobs(family(name)) - expected).max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_an_adapter_on_the_text_half_of_a_model_agrees_with_peft(model_type, tmp_path):
    base = write_multimodal(tmp_path / "base", model_type)
    expected = save_with_peft(tmp_path, base)
    np.testing.assert_allclose(logprobs(tmp_path), expected, atol=1e-3)


def test_an_adapter_of_some_layers_agrees_with_peft(family, tmp_path):
    some = {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}
    expected = save_with_peft(tmp_path, family("llama"), **some, rank_pattern={})
    np.testing.assert_allclose(logprobs(tmp_path), expected, atol=1e-3)


def test_a_gguf_base_gives_what_its_safetensors_do(tiny_model, adapters, tmp_path):
    base = convert(tiny_model, tmp_path / "tiny.gguf")
    write_adapter(tmp_path, tiny_model, rank=20, base_model_name_or_path=str(base))
    assert logprobs(tmp_path) == logprobs(adapters["wide"]) != logprobs(base)


@pytest.mark.slow
def test_an_adapter_follows_the_order_of_a_converted_base(llama_cpp, tmp_path):  # noqa: F811
    settings = {"gpt2": {"n_ctx": 512}, "neox": {}, "phi3": {}, "qwen3.5": {}}
    bases = [CASES[name].write(tmp_path / name, **own) for name, own in settings.items()]
    edit_config(tmp_path / "neox", rotary_pct=0.5)
    subprocess.run([sys.executable, converter.__file__, llama_cpp, *bases], check=True)
    for base in bases:
        expected = save_with_peft(base / "adapter", base)
        for file in ("plain.gguf", "fused.gguf"):
            with logitd.load(base / file, adapter={"a": base / "adapter"}, **OPTIONS) as lm:
                found = logprobs_in(lm.complete(model="a", **ECHO))
            np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=str(base / file))


def test_an_adapter_on_routed_experts_is_refused(family, tmp_path):
    write_adapter(tmp_path, family("qwen3-moe"))
    assert "layers.0.mlp.experts.0.down_proj.lora_A.weight" in refusal(tmp_path)


def run_together(base, adapters, requests, threads=1, **settings):
    """Each request is the number of an adapter and a prompt, which it scores and continues."""
    loaded = [Adapter.resolve(path) for path in adapters]
    backend = open_backend(locate(base, None), adapters=loaded, backend="cpu", threads=threads)
    results, futures = [([], []) for _ in requests], []
    with running_engine(base, backend=backend, **settings) as engine:
        for (adapter, prompt), (scores, outputs) in zip(requests, results, strict=True):
            generation = Generation(
                prompt=prompt,
                tokenizer=tokenizer_of(base),
                emit=outputs.append,
                max_tokens=12,
                seed=1,
                logprobs=2,
            )
            jobs = [ScoreJob(prompt, 1, 3, scores.append), SampleJob(generation)]
            futures.append(engine.submit(Group(jobs, namespace=Namespace.of(adapter))))
        for future in futures:
            future.result()
    return [(bits(scores[0]), by_choice(outputs)) for scores, outputs in results]


@pytest.mark.parametrize("name", ["llama", "qwen3.5", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_a_mixed_batch_gives_each_request_the_bits_that_it_gets_alone(name, family, tmp_path):
    base = family(name)
    adapters = [
        write_adapter(tmp_path / "wide", base, rank=20),
        write_adapter(tmp_path / "values", base, only="v_proj"),
    ]
    prompts = [ids([*random_ids(40), *random_ids(3 + seed, seed)]) for seed in (1, 2)]
    requests = [(adapter, prompt) for prompt in prompts for adapter in (1, 0, 2, 2, 1)]
    alone = [
        run_together(base, adapters[number - 1 : number], [(min(number, 1), prompt)])[0]
        for number, prompt in requests
    ]
    assert len({scores for scores, _ in alone}) == 6
    for settings in {}, {"threads": 3, "batch_tokens": 17}, {"slots": 130, "states": 3}:
        assert run_together(base, adapters, requests, **settings) == alone
