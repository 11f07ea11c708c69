import pytest

from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece_tokenizer


@pytest.fixture(scope="session")
def byte_level(tiny_model):
    return Tokenizer.load(tiny_model)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    write_sentencepiece_tokenizer(folder)
    return Tokenizer.load(folder)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
