"""A tokenizer from elsewhere must give the model's ordinary tokens the model's ids."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from logitd import LoadError
from logitd._models.loading.locate import load_text, locate
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.tiny import convert, llama_keys, logprobs, refusal
from tests.lora.support import write_adapter
from tests.support.reference import GPT2, SMOLLM2
from tests.support.tiny import write_byte_level_tokenizer, write_llama

TEXT = "The keeper counted the ships."


def edited(folder, edit):
    write_byte_level_tokenizer(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    edit(saved["model"])
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def swap(model):
    ids = model["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]


def shorten(model):
    del model["vocab"]["".join(model["merges"].pop())]


@pytest.mark.parametrize("edit", [swap, shorten])
@pytest.mark.parametrize("kind", ["tiny_model", "tiny_gguf"])
def test_other_ids_are_refused(kind, edit, tiny_model, tmp_path, request):
    model, other = request.getfixturevalue(kind), edited(tmp_path, edit)
    assert f"--tokenizer {other} is not the tokenizer of {model}" in refusal(model, tokenizer=other)
    adapter = write_adapter(other, tiny_model)
    for given in adapter, {"a": adapter}:
        assert f"adapter {adapter} is not the tokenizer" in refusal(model, adapter=given)


@pytest.mark.parametrize("kind", ["tiny_model", "tiny_gguf"])
def test_an_adapters_tokenizer_may_add_tokens(kind, tiny_model, tmp_path, request):
    model, adapter = request.getfixturevalue(kind), write_adapter(tmp_path, tiny_model)
    expected = logprobs(model, TEXT, adapter=adapter)
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    assert logprobs(model, TEXT, adapter=adapter) == expected


def test_every_token_of_a_large_gguf_vocabulary_counts(tiny_model, tmp_path):
    keys = llama_keys(tiny_model)
    tokens = [*keys["tokenizer.ggml.tokens"], *(f"word{n}" for n in range(420, 5000))]
    larger = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": None}
    checkpoint = locate(convert(tiny_model, tmp_path / "m.gguf", larger), None)
    ids = {text: token for token, text in enumerate(tokens)}
    load_text(checkpoint, edited(tmp_path, lambda model: model.update(vocab=ids)), False)
    ids |= {"word4001": 4002, "word4002": 4001}
    with pytest.raises(LoadError, match="word4001"):
        load_text(checkpoint, edited(tmp_path, lambda model: model.update(vocab=ids)), False)


def test_added_and_spare_tokens_may_be_renamed(tmp_path):
    def write_tokenizer(folder):
        edited(folder, lambda model: model["vocab"].update({"<unused0>": 420}))

    model = write_llama(tmp_path / "model", vocab_size=421, write_tokenizer=write_tokenizer)
    path = shutil.copytree(model, tmp_path / "renamed") / "tokenizer.json"
    path.write_text(path.read_text().replace("<unused0>", "<think>").replace("im_start", "user"))
    assert logprobs(model, TEXT, tokenizer=path.parent) == logprobs(model, TEXT)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_model_with_no_usable_tokenizer_takes_any(damage, tiny_model, tmp_path):
    damage(write_llama(tmp_path) / "tokenizer.json")
    assert logprobs(tmp_path, TEXT, tokenizer=tiny_model) == logprobs(tiny_model, TEXT)


def test_gpt2_refuses_the_tokenizer_of_smollm2():
    message = refusal(GPT2, tokenizer=SMOLLM2)
    assert "is not the tokenizer of" in message
