import functools

import pytest

from logitd._backends.cuda import backend
from tests.backends.family_cases import CASES
from tests.batch.conftest import cli  # noqa: F401
from tests.cuda import stand_in


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand-in") / "libcuda.so")


@pytest.fixture
def gpu(library):
    """The settings of the stand-in, which is the driver meanwhile."""
    with stand_in.as_the_driver(library) as settings:
        yield settings


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(backend, "_tried", set())


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: CASES[name].write(tmp_path_factory.mktemp(name)))
