import pytest

import logitd
from tests.batch.conftest import cli  # noqa: F401
from tests.serving.helpers import serve
from tests.support.tiny import write_llama


@pytest.fixture(scope="package")
def roomy_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("roomy-llama"), max_position_embeddings=4096)


@pytest.fixture(scope="package")
def service(roomy_model):
    with serve(roomy_model) as service:
        yield service


@pytest.fixture(scope="package")
def lm(service):
    return logitd.LanguageModel(service)
