"""Which base an adapter runs on, and which it refuses."""

# ruff: noqa: F811 - fixtures of other packages are imported

import json
import shutil

import numpy as np
import pytest

import logitd
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import locate
from tests.batch.conftest import cli  # noqa: F401
from tests.batch.support import write
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.test_hub import files  # noqa: F401
from tests.gguf.tiny import logprobs, refusal
from tests.lora.support import (
    ECHO,
    OPTIONS,
    logprobs_in,
    save_with_peft,
    torch_logprobs,
    write_adapter,
)
from tests.support.families import edit_config
from tests.support.reference import reference_model
from tests.support.tiny import write_llama

COMMANDS = {
    "score": [],
    "perplexity": ["-o", "-"],
    "classify": ["--labels", "yes,no", "--prompt", "{text}:"],
}


@pytest.fixture
def moved(tiny_model, tmp_path):
    """The adapter `wide`, in a folder whose name looks like NAME=PATH."""
    gone = str(tmp_path / "gone" / tiny_model.name)
    return write_adapter(tmp_path / "lr=1e-4", tiny_model, rank=20, base_model_name_or_path=gone)


def recorded(name):
    return {"base_model_class": name, "parent_library": "transformers.models.any"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_base_that_has_moved_is_given_as_the_model(command, cli, moved, adapters):
    run = [command, write("in.jsonl", [{"text": "The sea was calm"}]), *COMMANDS[command]]
    assert f"Give the base as --model, with --adapter {moved}" in cli(*run, "--model", moved).err
    expected = cli(*run, "--model", adapters["wide"])
    assert expected.status == 0
    assert expected.out != cli(*run).out
    for flag in moved, f"name={moved}":
        assert cli(*run, "--adapter", flag).out == expected.out


def test_python_applies_an_adapter_with_no_name(tiny_model, moved, adapters):
    assert logprobs(tiny_model, adapter=moved) == logprobs(adapters["wide"])


def test_compare_takes_a_base_and_its_adapter(cli, tiny_model, moved, adapters):
    def kl(*flags):
        report = json.loads(cli("compare", texts, "--json", *flags).out)
        return [candidate["kl"]["mean"] for candidate in report["candidates"]]

    texts, wide = write("in.jsonl", [{"text": "The sea was calm"}]), adapters["wide"]
    assert kl("--adapter", moved) == kl("--against", wide) != [0]
    both = ["--against", wide, "--against", tiny_model]
    assert kl("--adapter", moved, *both) == kl("--model", wide, *both)
    assert "Give --against" in cli("compare", texts).err


def test_a_folder_with_a_model_and_an_adapter_runs_as_in_transformers(tiny_model, tmp_path):
    save_with_peft(tmp_path, tiny_model)
    shutil.copy(tiny_model / "config.json", tmp_path)
    on_the_named_base = logprobs(tmp_path)
    write_llama(tmp_path, seed=1)
    expected = torch_logprobs(reference_model.__wrapped__(tmp_path))
    np.testing.assert_allclose(logprobs(tmp_path), expected, atol=1e-3)
    assert np.abs(expected - on_the_named_base).max() > 0.05
    assert locate(tmp_path, None).digest != Checkpoint.resolve(tmp_path).digest


def test_such_a_folder_is_a_base_for_other_adapters(tiny_model, adapters, tmp_path):
    both = shutil.copytree(tiny_model, tmp_path / "both")
    shutil.copytree(adapters["wide"], both, dirs_exist_ok=True)
    with logitd.load(both, adapter={"own": both, "other": adapters["values"]}, **OPTIONS) as lm:
        main, own, other = (
            logprobs_in(lm.complete(model=name, **ECHO)) for name in (None, "own", "other")
        )
    assert main == own == logprobs(adapters["wide"])
    assert other == logprobs(adapters["values"])


def test_weights_beside_an_adapter_on_the_hub_are_passed_over(files, adapters, tmp_path):
    merged = write_llama(tmp_path / "merged", seed=1)
    for folder in merged, adapters["wide"]:
        files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    assert logprobs("some/repo") == logprobs(adapters["wide"])


def test_a_base_in_bitsandbytes_leads_to_the_flags(tiny_model, tmp_path):
    base = write_llama(tmp_path / "4bit", quantization_config={"quant_method": "bitsandbytes"})
    adapter = write_adapter(tmp_path / "lora", base)
    assert f"with --adapter {adapter}" in refusal(adapter)
    assert logprobs(tiny_model, adapter=adapter) != logprobs(tiny_model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "is mistral"),
        ({"num_hidden_layers": 1}, "its base has 1 layers"),
        ({"num_hidden_layers": 3}, "its base has 3 layers"),
        ({"intermediate_size": 64}, "has the shape"),
    ],
)
def test_an_adapter_of_another_model_is_refused(config, named, tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "lora", write_llama(tmp_path / "other", **config))
    for given in adapter, {"a": adapter}:
        message = refusal(tiny_model, adapter=given)
        assert "made for another model" in message
        assert named in message


@pytest.mark.parametrize(
    ("layers", "config", "named"),
    [
        (1, {"target_modules": ["q_proj"]}, "ends at layer 0"),
        (3, {}, "the base has 2 layers"),
        (2, {"auto_mapping": recorded("Qwen2ForCausalLM")}, "is Qwen2ForCausalLM"),
    ],
)
def test_it_is_refused_when_that_model_is_gone(layers, config, named, tiny_model, tmp_path):
    other = write_llama(tmp_path / "other", num_hidden_layers=layers)
    adapter = write_adapter(tmp_path / "lora", other, only="q_proj", **config)
    shutil.rmtree(other)
    assert named in refusal(tiny_model, adapter=adapter)


def test_an_adapter_may_say_that_it_stops_early(tiny_model, tmp_path):
    only = "layers.0.self_attn.q_proj"
    plain = logprobs(write_adapter(tmp_path, tiny_model, only=only))
    write_adapter(
        tmp_path, tiny_model, only=only, target_modules=["q_proj"], layers_to_transform=[0]
    )
    assert logprobs(tmp_path) == plain


def test_a_gguf_file_of_llama_may_be_a_mistral(tiny_model, tiny_gguf, tmp_path):
    mistral = shutil.copytree(tiny_model, tmp_path / "mistral")
    edit_config(mistral, model_type="mistral", architectures=["MistralForCausalLM"])
    adapter = write_adapter(tmp_path, mistral, auto_mapping=recorded("MistralForCausalLM"))
    np.testing.assert_allclose(logprobs(tiny_gguf, adapter=adapter), logprobs(adapter), atol=1e-5)
