import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from logitd._backends.checkpoint import Checkpoint
from logitd._protocol.errors import LoadError, RequestError
from logitd._text.tokenizer import Tokenizer
from tests.support.reference import GPT2, PYTHIA, SMOLLM2
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CORPUS, write_byte_level_tokenizer

TEXTS = [
    "the keeper",
    " the  keeper\n\n1999  2024 it's IT'S",
    "\n“né” 🙂 東京 cafe\u0301",
    "a<|endoftext|>b </s> c<s>d<|im_end|> <extra> e<pad>",
    "x" + " " * 30 + "\t\r\n",
    CORPUS * 4,
]
EXTRA = {"added_tokens_decoder": {"420": {"content": "<extra>", "lstrip": True, "special": False}}}


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_same_as_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text).tolist() == ids, text[:50]
        assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)
    assert ours.size == len(theirs)
    assert (ours.bos_id, ours.eos_ids[0]) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.named_tokens == theirs.special_tokens_map


@pytest.mark.parametrize("model", [SMOLLM2, GPT2, PYTHIA])
def test_real_tokenizers_equal_transformers(model):
    assert_same_as_transformers(Checkpoint.resolve(model).folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", EXTRA | {"add_bos_token": False, "pad_token": "<pad>"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", {"additional_special_tokens": ["<extra>"], "split_special_tokens": True}),
        ("smollm3", {}),
        ("gpt2", {"tokenizer_class": None}),
        ("gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3", EXTRA | {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None}),
        ("bloom", {}),
    ],
)
def test_byte_level_variants_equal_transformers(tmp_path, family, settings):
    write_byte_level_tokenizer(tmp_path, adds_bos=settings.get("bos_token", True))
    update(tmp_path / "config.json", model_type=family)
    update(tmp_path / "tokenizer_config.json", **settings)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", EXTRA | {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("mistral", {"legacy": True}),
        ("phi3", EXTRA | {"legacy": True}),
        ("gemma2", {"tokenizer_class": "GemmaTokenizer"}),
        ("gemma3_text", {"tokenizer_class": "GemmaTokenizerFast", "boi_token": "<extra>"}),
    ],
)
def test_sentencepiece_variants_equal_transformers(tmp_path, family, settings):
    write_sentencepiece_tokenizer(tmp_path, **settings)
    update(tmp_path / "config.json", model_type=family)
    assert_same_as_transformers(tmp_path)


def test_a_folder_without_tokenizer_json_goes_through_transformers(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    update(tmp_path / "config.json", model_type="gpt2")
    update(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert_same_as_transformers(tmp_path)


def test_loading_does_not_import_transformers(tiny_model):
    code = (
        "import sys; from logitd._text.tokenizer import Tokenizer; Tokenizer.load(sys.argv[1]); "
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny_model], check=True)


def test_stored_truncation_padding_and_appended_eos_are_ignored(tmp_path, byte_level):
    write_byte_level_tokenizer(tmp_path)
    stored = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    stored.enable_truncation(8)
    stored.enable_padding(length=8)
    stored.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A <|im_end|>", special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)]
    )
    stored.save(str(tmp_path / "tokenizer.json"))
    for text in "a", CORPUS:
        assert Tokenizer.load(tmp_path).encode(text).tolist() == [0, *byte_level.encode(text)]


def test_bos_is_added_once(sentencepiece, byte_level):
    for text in "the", "<s>the", "":
        for add_bos in None, True:
            assert sentencepiece.encode(text, add_bos).tolist().count(1) == 1
    assert 1 not in sentencepiece.encode("the", add_bos=False)
    assert byte_level.encode("the", add_bos=True).tolist() == [0, *byte_level.encode("the")]
    assert byte_level.encode("").tolist() == [0]


def test_eos_stands_in_for_bos_and_the_configs_add_to_it(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    before = Tokenizer.load(tmp_path).digest
    update(tmp_path / "tokenizer_config.json", bos_token=None)
    update(tmp_path / "config.json", eos_token_id=1)
    update(tmp_path / "generation_config.json", eos_token_id=[0, 1, 2, 99999])
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.eos_ids == (2, 1, 0)
    assert tokenizer.encode("").tolist() == [2]
    assert tokenizer.digest != before


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text="the</s> the<|im_end|>\0\x7f\xad")
def test_a_fragments_bytes_join_to_its_text(tokenizer, text):
    ids = tokenizer.encode_fragment(text)
    assert b"".join(tokenizer.token_bytes[token] for token in ids) == text.encode()


def test_a_prepending_normalizer_adds_nothing_to_a_fragment(tmp_path, sentencepiece):
    write_sentencepiece_tokenizer(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    update(tmp_path / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.token_bytes[tokenizer.encode("the")[1]] == b" the"
    assert [tokenizer.token_bytes[t] for t in tokenizer.encode_fragment("the")] == [b"the"]


@given(
    unit=st.sampled_from([" the", " keeper", "▁keeper", " ", "<|endoftext|>"]) | st.text(min_size=1)
)
def test_the_length_bound_is_sound(tokenizer, unit):
    text = unit * (3000 // len(unit))
    assert tokenizer.fewest_tokens(text) <= len(tokenizer.encode(text))


def test_the_length_bound_is_useful_and_allows_for_swallowed_space(tokenizer, tmp_path):
    assert tokenizer.fewest_tokens(CORPUS * 10) > len(tokenizer.encode(CORPUS * 10)) / 8
    write_byte_level_tokenizer(tmp_path)
    update(tmp_path / "tokenizer_config.json", **EXTRA)
    stripping, text = Tokenizer.load(tmp_path), " " * 5000 + "<extra>"
    assert stripping.fewest_tokens(text) <= len(stripping.encode(text)) == 1


@pytest.mark.parametrize("text", ["a\ud83d", "a" * 5000 + "\ud83d"], ids=["short", "long"])
def test_a_lone_surrogate_is_refused(byte_level, text):
    with pytest.raises(RequestError, match="lone surrogate"):
        byte_level.encode(text)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_broken_file_is_a_load_error(tmp_path, name):
    write_byte_level_tokenizer(tmp_path)
    (tmp_path / name).write_text('{"cut short')
    with pytest.raises(LoadError, match=str(tmp_path)):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_without_a_tokenizer_is_a_load_error(tmp_path, family):
    update(tmp_path / "config.json", model_type=family)
    with pytest.raises(LoadError, match=r"tokenizer\.json"):
        Tokenizer.load(tmp_path)
