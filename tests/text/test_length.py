import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._text.tokenizer import length
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.tiny import CORPUS, write_byte_level_tokenizer
from tests.text.variants import update, write_tokenizer_with_gaps

UNITS = st.sampled_from([*CORPUS.split(), " the", "▁keeper", " ", "<|endoftext|>", "</s>"])


def tokens_in(tokenizer, texts):
    return sum(len(tokenizer.encode_fragment(text)) for text in texts)


@given(units=st.lists(UNITS | st.text(min_size=1), min_size=1), repeats=st.integers(1, 40))
def test_the_bound_is_sound(tokenizer, units, repeats):
    for texts in (units * repeats, ["".join(units) * repeats], [units[0] * 100]):
        assert tokenizer.fewest_tokens(texts) <= tokens_in(tokenizer, texts)


def test_a_token_that_a_slice_cuts_counts_once(byte_level, monkeypatch):
    monkeypatch.setattr(length, "_SLICE", 50)
    assert 100 < byte_level.fewest_tokens(["<|endoftext|>" * 200]) <= 200


@pytest.mark.parametrize(
    "text",
    [
        CORPUS,
        "the" * 500,
        "東京の夜" * 200,
        "".join(random.Random(0).choices(string.ascii_letters, k=999)),
    ],
    ids=["prose", "repeats", "japanese", "noise"],
)
def test_the_bound_is_useful(tokenizer, text):
    assert tokenizer.fewest_tokens([text]) > tokens_in(tokenizer, [text]) / 4


def test_the_bound_allows_for_text_that_is_swallowed_dropped_or_composed(tmp_path):
    write_tokenizer_with_gaps(tmp_path)
    greedy = {"420": {"content": "<extra>", "lstrip": True}, "421": {"content": "é" * 8}}
    update(tmp_path / "tokenizer_config.json", added_tokens_decoder=greedy)
    update(tmp_path / "tokenizer.json", normalizer={"type": "NFC"})
    tokenizer = Tokenizer.load(tmp_path)
    for text in " " * 5000 + "<extra>", "\4" * 5000 + "a", "e\u0301" * 8:
        assert tokenizer.fewest_tokens([text]) <= tokens_in(tokenizer, [text]) == 1


def test_there_is_no_bound_where_a_normalizer_may_shorten_the_text(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    update(tmp_path / "tokenizer.json", normalizer=strip)
    assert Tokenizer.load(tmp_path).fewest_tokens([" " * 5000]) == 0
