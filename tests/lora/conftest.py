import pytest

from tests.lora.support import write_adapter


@pytest.fixture(scope="package")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "wide": write_adapter(folder / "wide", tiny_model, rank=20),
        "values": write_adapter(folder / "values", tiny_model, only="v_proj"),
    }
