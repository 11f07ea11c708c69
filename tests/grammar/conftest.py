import pytest

from logitd._grammar.compiler import Grammars
from logitd._protocol.limits import Limits
from logitd._text.tokenizer.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer.load(tiny_model)


@pytest.fixture(scope="session")
def grammars(tokenizer):
    return Grammars(tokenizer, tokenizer.size, Limits())
