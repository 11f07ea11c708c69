import pytest
from tokenizers import Tokenizer

from logitd import LanguageModel
from tests.serving.helpers import serve


@pytest.fixture(scope="package")
def service(tiny_model):
    with serve(tiny_model) as service:
        yield service


@pytest.fixture(scope="package")
def lm(service):
    return LanguageModel(service)


@pytest.fixture(scope="package")
def encode(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids
