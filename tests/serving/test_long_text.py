import random

import pytest

from logitd._serving import long_text
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CORPUS, write_byte_level_tokenizer
from tests.text.variants import write_prepending_tokenizer

ODDITIES = ["\n", "\n\n", "   ", " ", " ", " ", "🙂", "東京", "</s>", "<|im_end|>", "1234567", "."]


@pytest.mark.parametrize(
    "write", [write_byte_level_tokenizer, write_sentencepiece_tokenizer, write_prepending_tokenizer]
)
def test_pieces_give_the_ids_of_the_whole(tmp_path, monkeypatch, write):
    write(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    monkeypatch.setattr(long_text, "_PIECE", 600)
    mixed = "".join(random.Random(0).choices(CORPUS.split() + ODDITIES * 10, k=4000))
    unbroken = ["".join(mixed.split()), "東京の夜" * 2000, "the" * 3000, "0" * 9000]
    for text in ("", "short", " " * 3000 + "the", mixed, *unbroken):
        whole, spans = tokenizer.encode_with_spans(text)
        ids, offsets = long_text.encode_long(tokenizer, text, offsets=True)
        assert ids.tolist() == whole.tolist()
        assert offsets.tolist() == [start for start, _ in spans]
    for text in (mixed, *unbroken):

        def encode(start, end, text=text):
            return tokenizer.encode_many([text[start:end]], offsets=False)[0]

        assert len(list(long_text._pieces(tokenizer, text, encode))) > len(text) / 1200


def test_a_token_that_swallows_more_than_a_tail_is_still_found(tmp_path, monkeypatch):
    greedy = {"420": {"content": "<extra>", "lstrip": True}}
    write_sentencepiece_tokenizer(tmp_path, added_tokens_decoder=greedy)
    tokenizer = Tokenizer.load(tmp_path)
    monkeypatch.setattr(long_text, "_PIECE", 600)
    text = "a" + "\n" * 900 + "<extra>" + CORPUS * 3
    whole = tokenizer.encode(text, add_bos=False)
    assert long_text.encode_long(tokenizer, text).ids.tolist() == whole.tolist()
