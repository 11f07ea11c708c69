import random

import pytest

from logitd._service import long_text
from logitd._text.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import CORPUS, write_byte_level_tokenizer

ODDITIES = ["\n", "\n\n", "   ", " ", " ", " ", "🙂", "東京", "</s>", "<|im_end|>", "1234567", "."]


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (write_byte_level_tokenizer, {}),
        (write_sentencepiece_tokenizer, {}),
        (write_sentencepiece_tokenizer, {"legacy": True}),
    ],
)
def test_pieces_give_the_ids_of_the_whole(tmp_path, monkeypatch, write, settings):
    write(tmp_path, **settings)
    tokenizer = Tokenizer.load(tmp_path)
    monkeypatch.setattr(long_text, "_PIECE", 300)
    mixed = "".join(random.Random(0).choices(CORPUS.split() + ODDITIES * 10, k=10_000))
    assert len(list(long_text._seams(tokenizer, mixed))) > 50
    for text in ("", "short", "x" * 2000, mixed):
        whole = tokenizer.encode(text, add_bos=False)
        assert long_text.encode_long(tokenizer, text).tolist() == whole.tolist()
