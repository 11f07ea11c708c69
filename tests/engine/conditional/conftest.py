import pytest

from tests.backends.family_cases import CASES
from tests.engine.conditional.brute import TOKENS, write_tokenizer
from tests.serving.helpers import load
from tests.support.tiny import write_llama


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few-tokens")
    return write_llama(folder, seed=3, vocab_size=len(TOKENS), write_tokenizer=write_tokenizer)


@pytest.fixture(scope="package")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few-tokens-hybrid")
    return CASES["qwen3.5"].write(folder, vocab_size=len(TOKENS), write_tokenizer=write_tokenizer)


@pytest.fixture(scope="package")
def lm(model):
    with load(model) as lm:
        yield lm


@pytest.fixture(scope="package")
def wide(tiny_model):
    """With more tokens than a search looks at in one go."""
    with load(tiny_model) as lm:
        yield lm
