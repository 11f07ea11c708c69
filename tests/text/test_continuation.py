import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._text.continuation import Context
from tests.support.tiny import CORPUS


def spelled(tokenizer, ids):
    return b"".join(tokenizer.token_bytes[token] for token in ids).decode()


@given(cut=st.integers(1, 3 * len(CORPUS) - 30), length=st.integers(1, 20))
def test_the_split_is_the_harnesses_unless_a_token_spans_the_join(tokenizer, cut, length):
    text = CORPUS.lstrip() * 3
    prompt, rest = text[:cut], text[cut : cut + length]
    before = tokenizer.encode(prompt.rstrip()).tolist()
    whole = tokenizer.encode(prompt + rest).tolist()

    context = Context(tokenizer, prompt)
    ids = context.continuation(rest).tolist()
    assert context.ids.tolist() == before
    assert spelled(tokenizer, ids) == text[len(prompt.rstrip()) : cut + length]
    if whole[: len(before)] == before:
        assert ids == whole[len(before) :]


@pytest.mark.parametrize(("prompt", "rest"), [("The answer is no", "t"), ('{"ok":"', '"}')])
def test_a_continuation_keeps_its_own_text(tokenizer, prompt, rest):
    assert spelled(tokenizer, Context(tokenizer, prompt).continuation(rest)) == rest


@pytest.mark.parametrize("prompt", ["", " "])
def test_an_empty_context_is_bos(tokenizer, prompt):
    context = Context(tokenizer, prompt)
    ids = [*context.ids, *context.continuation("the sea")]
    assert len(context.ids) == 1
    assert ids == tokenizer.encode(prompt + "the sea", add_bos=True).tolist()
