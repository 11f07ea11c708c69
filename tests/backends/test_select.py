"""What `--backend auto` takes, with a GPU and without."""

import logging

import pytest

from logitd._backends import select
from logitd._models.loading.adapter import Adapter
from logitd._models.loading.locate import locate
from logitd._protocol.errors import LoadError
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.lora.support import write_adapter
from tests.support.families import edit_config, write_family
from tests.support.tiny import write_llama


@pytest.fixture
def choose(monkeypatch, caplog):
    """Gives the backend's name and dtype. Where there is no GPU, torch makes do with the CPU."""
    caplog.set_level(logging.INFO, "logitd")

    monkeypatch.setattr(select, "_has_gpu_files", lambda: False)  # tests/cuda has the rest.

    def choose(model, *, gpu, **options):
        monkeypatch.setattr(select, "_torch_sees_gpu", lambda: gpu)
        backend = select.open_backend(locate(model, None), threads=1, **options)
        backend.close()
        return backend.name, backend.numerics.products

    return choose


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        (False, {}, ("cpu", "float32")),
        (False, {"dtype": "bfloat16"}, ("cpu", "bfloat16")),
        (False, {"dtype": "float16"}, ("torch", "float16")),
        (True, {}, ("torch", "float32")),
        (True, {"dtype": "auto", "device": "auto"}, ("torch", "float32")),
        (True, {"dtype": "bfloat16"}, ("torch", "bfloat16")),
        (True, {"device": "cpu"}, ("cpu", "float32")),
        (True, {"backend": "cpu"}, ("cpu", "float32")),
    ],
)
def test_the_choice_for_a_bfloat16_checkpoint(gpu, options, expected, choose, tmp_path):
    write_family(tmp_path, "llama", dtype="bfloat16")
    assert choose(tmp_path, gpu=gpu, **options) == expected


def test_a_gguf_file_runs_on_cpu_beside_a_gpu(choose, tiny_gguf, caplog):  # noqa: F811
    assert choose(tiny_gguf, gpu=True) == ("cpu", "float32")
    assert "only --backend cpu runs. Using the cpu backend." in caplog.text


def test_an_adapter_runs_on_cpu_beside_a_gpu(choose, tiny_model, tmp_path, caplog):
    write_adapter(tmp_path, tiny_model)
    assert choose(tiny_model, gpu=True, adapters=[Adapter.resolve(str(tmp_path))])[0] == "cpu"
    assert "does not apply adapters. Using the cpu backend." in caplog.text


def test_a_model_that_transformers_cannot_load_runs_on_cpu(choose, tmp_path, caplog):
    text = {"model_type": "llama"} | locate(write_llama(tmp_path), None).config
    edit_config(tmp_path, model_type="mistral3", text_config=text, vision_config="broken")
    assert choose(tmp_path, gpu=True)[0] == "cpu"
    assert "transformers cannot load" in caplog.text
    with pytest.raises(LoadError, match="transformers cannot load"):
        choose(tmp_path, gpu=True, backend="torch")


@pytest.mark.parametrize("gpu", [False, True])
def test_a_model_that_neither_runs_is_refused_with_both_reasons(gpu, choose, tmp_path):
    with pytest.raises(LoadError, match="upgrade transformers") as caught:
        choose(write_llama(tmp_path, model_type="yet-to-come"), gpu=gpu)
    assert "The cpu backend does not implement" in str(caught.value)


def test_a_full_gpu_is_refused_and_not_passed_over(choose, tiny_model, monkeypatch):
    monkeypatch.setattr("logitd._backends.torch.loading.free_memory", lambda _: 200_000)
    with pytest.raises(LoadError, match="--dtype bfloat16"):
        choose(tiny_model, gpu=True)
