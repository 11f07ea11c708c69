import functools

import pytest

from tests.backends.torch.models import MODELS
from tests.support.families import write_family


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        model = MODELS[name]
        return write_family(tmp_path_factory.mktemp(name), model.model_type, **model.config)

    return write
