"""The tokenizer and the template come from the file, or from `--tokenizer`."""

import io

import pytest
import sentencepiece

import logitd
from logitd._models.gguf.splits import SPLITS
from logitd._models.loading.locate import load_text, locate
from tests.gguf.tiny import OPTIONS, convert, llama_keys, logprobs, refusal
from tests.support.tiny import CORPUS, write_byte_level_tokenizer

QUESTION = {"messages": [{"role": "user", "content": "Calm?"}], "max_tokens": 1}
TEXTS = [*CORPUS.splitlines(), " the  sea ", "Größe 🌊\n\n12345", "e\u0301"]


def train_sentencepiece(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


@pytest.fixture
def text_of(tiny_model, tmp_path):
    def load(supplied=None, **keys):
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = convert(tiny_model, tmp_path / "m.gguf", keys)
        return load_text(locate(path, None), supplied, False)[0]

    return load


def test_it_is_the_tokenizer_that_was_converted(text_of, tiny_model):
    ours, theirs = text_of(), load_text(locate(tiny_model, None), None, False)[0]
    for text in [*TEXTS, "<|im_start|>user\nhi<|im_end|>"]:
        assert ours.encode(text).tolist() == theirs.encode(text).tolist()
    assert (ours.token_bytes, ours.special_ids) == (theirs.token_bytes, theirs.special_ids)
    assert ours.named_tokens == theirs.named_tokens


@pytest.mark.parametrize("prefixed", [True, False])
def test_scores_give_the_tokens_of_sentencepiece(prefixed, text_of):
    theirs = train_sentencepiece(add_dummy_prefix=prefixed)
    ours = text_of(
        model="llama",
        tokens=[theirs.id_to_piece(token) for token in range(420)],
        scores=[theirs.get_score(token) for token in range(420)],
        token_type=[2, 3, 3] + [6] * 256 + [1] * 161,
        bos_token_id=1,
        add_space_prefix=prefixed,
    )
    for text in TEXTS:
        assert ours.encode(text).tolist() == theirs.encode(text, add_bos=True)
        assert ours.decode(theirs.encode(text)) == text


def test_without_scores_the_order_of_the_tokens_stands_for_them(text_of, caplog):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "bc", "ab", "▁a", "a", "b", "c", "▁"]
    tokenizer = text_of(model="llama", tokens=tokens, token_type=None, scores=[-1000.0] * 11)
    assert [tokens[t] for t in tokenizer.encode(" abc", add_bos=False)] == ["▁", "▁a", "bc"]
    assert "ranked by id" in caplog.text


@pytest.mark.parametrize("name", SPLITS)
def test_no_pre_tokenizer_loses_text(name, text_of):
    tokenizer, text = text_of(pre=name), "".join(TEXTS[:-1])
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text


def test_bos_is_added_as_the_file_says_or_else_as_its_pre_tokenizer_does(text_of):
    assert not text_of().adds_bos
    assert text_of(add_bos_token=True).encode("a")[0] == 0
    assert text_of(pre="llama-bpe").adds_bos
    assert not text_of(pre="llama-bpe", add_bos_token=False).adds_bos


def test_markers_end_a_reply_and_padding_has_no_text(text_of, tiny_model):
    keys = llama_keys(tiny_model)

    def with_added(*added):
        tokens = [*keys["tokenizer.ggml.tokens"], *added, f"[PAD{420 + len(added)}]"]
        kinds = keys["tokenizer.ggml.token_type"] + [3] * len(added) + [5]
        return text_of(tokens=tokens, token_type=kinds)

    assert with_added("<|end|>", "<|other|>").eos_ids == (2, 0, 420)
    assert with_added("<|end|>", "<|return|>").eos_ids == (2, 0, 421)
    assert with_added().size == 420


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "tokenizer.ggml.pre='novel'"),
        ({"tokenizer.ggml.pre": "default"}, "tokenizer.ggml.pre='default'"),
        ({"tokenizer.ggml.pre": None}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model='t5'"),
        ({"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}, "no tokenizer"),
    ],
)
def test_an_unknown_tokenizer_is_refused_until_one_is_supplied(keys, named, tiny_model, tmp_path):
    path = convert(tiny_model, tmp_path / "m.gguf", keys)
    assert named in refusal(path)
    assert "--tokenizer" in refusal(path)
    assert logprobs(path, CORPUS[:99], tokenizer=tiny_model) == logprobs(tiny_model, CORPUS[:99])


def test_a_supplied_tokenizer_brings_its_template_if_it_has_one(tiny_gguf, tiny_model, tmp_path):
    def prompt_tokens(model, **options):
        with logitd.load(model, **OPTIONS | options) as lm:
            return lm.chat(**QUESTION).usage.prompt_tokens

    write_byte_level_tokenizer(tmp_path / "with", chat_template="{{ messages[0].content }}")
    write_byte_level_tokenizer(tmp_path / "without", chat_template=None)
    for model in tiny_gguf, tiny_model:
        bare = prompt_tokens(model, tokenizer=tmp_path / "with")
        assert 0 < bare <= len("Calm?")
        assert prompt_tokens(model, tokenizer=tmp_path / "without") == prompt_tokens(model) > bare


def test_the_template_runs_in_the_sandbox(tiny_model, tmp_path):
    template = {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"}
    with (
        logitd.load(convert(tiny_model, tmp_path / "m.gguf", template), **OPTIONS) as lm,
        pytest.raises(logitd.RequestError, match="unsafe"),
    ):
        lm.chat(**QUESTION)
