"""What cannot be run is refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import logitd
from logitd._backends import select
from logitd._models.loading.checkpoint import Checkpoint
from tests.support.tiny import write_llama


def refusal(model, **options):
    with pytest.raises(logitd.LoadError) as caught:
        logitd.load(model, **{"backend": "cpu"} | options)
    return str(caught.value)


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "model_type='mamba'"),
        ({"hidden_act": "xielu"}, "hidden_act='xielu'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "is quantised"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps must be a number"),
        ({"max_position_embeddings": -1}, "max_position_embeddings must be a positive"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"head_dim": 10}, "calls for (40, 48)"),
    ],
)
def test_config_is_refused_by_name(config, named, tmp_path):
    assert named in refusal(write_llama(tmp_path, **config))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor norm.weight"),
        (lambda t: t.update({"model.layers.0.sinks": np.ones(4, "f")}), "layers.0.sinks"),
        (lambda t: t.update({"model.norm.weight": np.ones(48, np.int8)}), "is I8"),
    ],
)
def test_tensors_are_refused_by_name(edit, named, tmp_path):
    edit_weights(write_llama(tmp_path), edit)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("model.safetensors", lambda data: data[:-100], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", lambda _: b"", "Cannot read the weights"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", lambda data: data[:-5], "config.json"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_damaged_file(file, damage, named, tmp_path):
    path = write_llama(tmp_path) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("shard", "named"), [("gone.safetensors", "lacks gone"), ("../outside", "files beside it")]
)
def test_bad_index(shard, named, tmp_path):
    (write_llama(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    assert named in refusal(tmp_path)


def test_things_that_are_not_checkpoints(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "GGUF" in refusal("model.gguf")
    (tmp_path / "config.json").write_text("{}")
    assert "is a file" in refusal(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "gpu"}, "backend cannot be"),
        ({"dtype": "float16"}, "--dtype"),
        ({"device": "cuda"}, "--device"),
        ({"revision": "main"}, "--revision"),
        ({"max_context": 513}, "--max-context"),
        ({"cache_memory": 100}, "--cache-memory"),
    ],
)
def test_bad_option(options, named, tiny_model):
    assert named in refusal(tiny_model, **options)


def test_without_torch_the_message_gives_the_cause_and_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "_torch_is_installed", lambda: False)
    message = refusal(write_llama(tmp_path, model_type="mamba"), backend="auto")
    assert "model_type='mamba'" in message
    assert "pip install" in message


def test_a_small_cache_lowers_the_context_and_says_so(tiny_model, caplog):
    with logitd.load(tiny_model, backend="cpu", cache_memory="100KB") as lm:
        assert lm.max_context < 512
        assert f"The cache holds {lm.max_context} tokens" in caplog.text
        reply = lm.complete(prompt=[5] * lm.max_context, max_tokens=1)
    assert reply.usage.completion_tokens == 1


def test_digest_follows_the_content_and_not_the_place(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert Checkpoint.resolve(copy).digest == Checkpoint.resolve(tiny_model).digest
    edit_weights(copy, lambda tensors: tensors["model.norm.weight"].put(0, 2.0))
    assert Checkpoint.resolve(copy).digest != Checkpoint.resolve(tiny_model).digest


@pytest.mark.parametrize(
    ("absent", "loads"),
    [
        (["vocab.json", "merges.txt", "trainer_state.json", "modeling.py"], True),
        (["generation_config.json"], False),
        (["chat_template.jinja"], False),
        (["special_tokens_map.json"], False),
    ],
)
def test_offline_a_cache_needs_only_the_files_that_are_read(absent, loads, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--some--model"
    present = [path.name for path in write_llama(repository / "snapshots" / commit).iterdir()]
    files = {name: {"size": 1, "blob_id": "b" * 40} for name in present + absent}
    listing = json.dumps({"format_version": 1, "files": files})
    for name, text in ("refs/main", commit), (f"trees/{commit}.json", listing):
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if loads:
        with logitd.load("some/model", backend="cpu", cache_memory="1MB") as lm:
            assert lm.perplexity("the sea").tokens
    else:
        assert absent[0] in refusal("some/model")


def test_an_overflow_fails_only_the_prompt_that_causes_it(tmp_path):
    edit_weights(write_llama(tmp_path), lambda t: t["model.embed_tokens.weight"][9].fill(np.nan))
    scoring = {"echo": True, "logprobs": 1, "max_tokens": 0}
    with logitd.load(tmp_path, backend="cpu") as lm:
        with pytest.raises(logitd.RequestError, match="not finite"):
            lm.complete(prompt=[5, 6, 7, 9, 8], **scoring)
        # These nodes were computed in one tile with the NaN that follows them.
        reply = lm.complete(prompt=[5, 6, 7, 8], **scoring)
    assert reply.usage.prompt_tokens_details.cached_tokens == 3
    assert np.isfinite(reply.choices[0].logprobs.token_logprobs[1:]).all()
