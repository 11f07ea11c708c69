import pytest

from tests.batch.conftest import cli  # noqa: F401
from tests.compare.support import with_noise


@pytest.fixture(scope="package")
def near(tiny_model, tmp_path_factory):
    """Its KL is about that of the rounding of a float32 logprob."""
    return with_noise(tiny_model, tmp_path_factory.mktemp("compare") / "near", 2e-5)


@pytest.fixture(scope="package")
def far(tiny_model, tmp_path_factory):
    return with_noise(tiny_model, tmp_path_factory.mktemp("compare") / "far", 0.03)
