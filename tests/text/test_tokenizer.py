import subprocess
import sys

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from logitd._models.loading.checkpoint import Checkpoint
from logitd._protocol.errors import LoadError, RequestError
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.reference import GPT2, PYTHIA, SMOLLM2
from tests.support.tiny import CORPUS, write_byte_level_tokenizer
from tests.text.variants import update, write_prepending_tokenizer

TEXTS = [
    "the keeper",
    " the  keeper\n\n1999  2024 it's IT'S",
    "\n“né” 🙂 東京 cafe\u0301",
    "a<|endoftext|>b </s> c<s>d<|im_end|> <extra> e<pad>",
    "x" + " " * 30 + "\t\r\n",
    "Here are the steps:\n\n1. Boil water.\n\n2. Add pasta.",
    CORPUS * 4,
]
EXTRA = {"added_tokens_decoder": {"420": {"content": "<extra>", "lstrip": True, "special": False}}}


def assert_follows_the_file(folder):
    ours = Tokenizer.load(folder)
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        ids = stored.encode(text).ids
        assert ours.encode(text).tolist() == ids, text[:50]
        assert ours.decode(ids) == stored.decode(ids, skip_special_tokens=False)
    assert ours.size == stored.get_vocab_size()
    return ours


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


@pytest.mark.parametrize(
    ("model", "bos", "eos"), [(SMOLLM2, 1, 2), (GPT2, 50256, 50256), (PYTHIA, 0, 0)]
)
def test_real_tokenizers_follow_their_files(model, bos, eos):
    tokenizer = assert_follows_the_file(Checkpoint.resolve(model).folder)
    assert (tokenizer.bos_id, tokenizer.eos_ids) == (bos, (eos,))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama", {"add_prefix_space": False, "pad_token": "<pad>"}),
        ("llama", {"added_tokens_decoder": {"2": {"content": "</s>", "lstrip": True}}}),
        ("gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("gemma2", {"tokenizer_class": "GemmaTokenizer"}),
        ("bloom", {"tokenizer_class": None}),
    ],
)
def test_no_class_or_setting_changes_the_file(tmp_path, family, settings):
    write_prepending_tokenizer(tmp_path, **settings)
    update(tmp_path / "config.json", model_type=family)
    assert_follows_the_file(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": EXTRA},
        {"tokenizer_config.json": EXTRA | {"boi_token": "<extra>"}},
        {"tokenizer_config.json": {"split_special_tokens": True}},
        {"added_tokens.json": {"<extra>": 420}, "special_tokens_map.json": {"pad_token": "the"}},
    ],
)
def test_tokens_that_other_files_add_are_those_of_transformers(tmp_path, files):
    write_byte_level_tokenizer(tmp_path, adds_bos=True)
    for name, changes in files.items():
        update(tmp_path / name, **changes)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_an_add_bos_token_that_the_file_contradicts_is_reported(tmp_path, caplog, adds_bos):
    write_byte_level_tokenizer(tmp_path, adds_bos=adds_bos)
    for stated in adds_bos, not adds_bos:
        update(tmp_path / "tokenizer_config.json", add_bos_token=stated)
        assert Tokenizer.load(tmp_path).adds_bos == adds_bos
        assert ("add_bos_token" in caplog.text) == (stated != adds_bos)


def test_the_digest_follows_only_what_is_read(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    before = Tokenizer.load(tmp_path).digest
    (tmp_path / "vocab.json").write_text("{}")
    assert Tokenizer.load(tmp_path).digest == before
    update(tmp_path / "tokenizer_config.json", **EXTRA)
    assert Tokenizer.load(tmp_path).digest != before


def test_characters_that_become_the_unknown_token_count_as_dropped(tmp_path, sentencepiece):
    vocabulary = {"<unk>": 0, "a": 1, "é": 2}
    model = tokenizers.models.BPE(vocabulary, [], unk_token="<unk>")
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.load(tmp_path).dropped("aé東b東") == ("東b", 7)
    assert sentencepiece.dropped("aé東b\4") == ("", 0)


def test_a_folder_without_tokenizer_json_goes_through_transformers(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    update(tmp_path / "config.json", model_type="gpt2")
    update(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert_same_as_transformers(tmp_path)


def test_loading_any_family_does_not_import_transformers(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    update(tmp_path / "config.json", model_type="granite")
    code = (
        "import sys; from logitd._text.tokenizer.tokenizer import Tokenizer; "
        "Tokenizer.load(sys.argv[1]); sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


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
    assert byte_level.encode("", add_bos=True).tolist() == [0]
    assert byte_level.encode("").tolist() == []


def test_eos_stands_in_for_bos_and_the_configs_add_to_it(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    before = Tokenizer.load(tmp_path).digest
    update(tmp_path / "tokenizer_config.json", bos_token=None)
    update(tmp_path / "config.json", eos_token_id=1)
    update(tmp_path / "generation_config.json", eos_token_id=[0, 1, 2, 99999])
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.eos_ids == (2, 1, 0)
    assert tokenizer.encode("", add_bos=True).tolist() == [2]
    assert tokenizer.digest != before


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
@example(text="the</s> the<|im_end|>\0\x7f\xad")
def test_a_fragments_bytes_join_to_its_text(tokenizer, text):
    ids = tokenizer.encode_fragment(text)
    assert b"".join(tokenizer.token_bytes[token] for token in ids) == text.encode()


def test_a_prepending_normalizer_adds_nothing_to_a_fragment(tmp_path, sentencepiece):
    write_prepending_tokenizer(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.token_bytes[tokenizer.encode("the")[1]] == b" the"
    assert [tokenizer.token_bytes[t] for t in tokenizer.encode_fragment("the")] == [b"the"]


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
