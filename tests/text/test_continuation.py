import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._text.tokenizer.continuation import TokenisedContext
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.tiny import CORPUS

LONG = {
    "prose": CORPUS.lstrip() * 3,
    "no spaces": "".join(CORPUS.split()) * 3,
    "chinese": "灯塔看守人数着夜里经过的船只。" * 120,
    "repeats": "the" * 300 + "0" * 900,
}


def spelled(tokenizer, ids):
    return b"".join(tokenizer.token_bytes[token] for token in ids).decode()


def context_of(tokenizer, text):
    return TokenisedContext(tokenizer, text, tokenizer.encode(text, add_bos=None if text else True))


@given(kind=st.sampled_from(list(LONG)), cut=st.integers(1, 1700), length=st.integers(1, 20))
def test_the_split_is_that_of_the_whole_unless_a_token_spans_the_join(tokenizer, kind, cut, length):
    prompt, rest = LONG[kind][:cut].rstrip(), LONG[kind][cut : cut + length]
    before, whole = tokenizer.encode(prompt).tolist(), tokenizer.encode(prompt + rest).tolist()
    expected = tokenizer.encode_fragment(rest).tolist()
    if whole[: len(before)] == before:
        expected = whole[len(before) :]
    context = context_of(tokenizer, prompt)
    assert context.continuation(rest).tolist() == expected
    first, second = context.split(rest)
    assert spelled(tokenizer, second) == rest
    assert [*first, *second] in (whole, before + expected)


@pytest.mark.parametrize("kind", LONG)
def test_only_the_join_is_tokenised_again(tokenizer, kind, monkeypatch):
    context, lengths = context_of(tokenizer, LONG[kind]), []
    for name in ("encode", "encode_with_spans"):

        def noting(self, text, *, method=getattr(Tokenizer, name), **options):  # noqa: B008
            lengths.append(len(text))
            return method(self, text, **options)

        monkeypatch.setattr(Tokenizer, name, noting)
    context.continuation(" 是")
    assert context.split("是")[0] is context.split("否")[0]
    assert len(lengths) == 3
    assert max(lengths) < 300


@pytest.mark.parametrize(("prompt", "rest"), [("The answer is no", "t"), ('{"ok":"', '"}')])
def test_a_continuation_keeps_its_own_text(tokenizer, prompt, rest):
    context = context_of(tokenizer, prompt)
    assert spelled(tokenizer, context.continuation(rest)) == rest
    assert spelled(tokenizer, context.split(rest)[1]) == rest


def test_after_an_empty_context_a_text_starts_as_a_prompt_does(tokenizer):
    context = context_of(tokenizer, "")
    ids = [*context.ids, *context.continuation("the sea")]
    assert ids == tokenizer.encode("the sea", add_bos=True).tolist()


@pytest.mark.parametrize("text", ["the", "7"])
def test_the_space_before_a_text_is_always_its_own(tokenizer, text):
    before, own = context_of(tokenizer, "Answer: ").split(text)
    assert before.tolist() == tokenizer.encode("Answer:").tolist()
    assert spelled(tokenizer, own) == f" {text}"
