import pytest

from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.samplers.support import load


@pytest.fixture(scope="package")
def lm(tiny_model):
    with load(tiny_model) as lm:
        yield lm


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return Tokenizer.load(tiny_model)
