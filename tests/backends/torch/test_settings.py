"""float32 is float32 whatever the program allows torch, and the program's settings survive."""

import numpy as np
import pytest
import torch

from logitd._backends.base import Segment
from tests.backends.torch.models import open_backend
from tests.backends.torch.test_families import assert_agrees
from tests.support.engine import log_sum_exps


@pytest.fixture
def careless_program():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("careless_program")
@pytest.mark.parametrize("name", ["granite", "convolution-hybrid"])
def test_products_are_not_rounded(name, folder_of):
    backend, seen = open_backend(folder_of(name)), set()
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    before = [each.fp32_precision for each in operations]
    # Most processors have no narrower product to fall into, so look at the settings too.
    backend._network.model.get_output_embeddings().register_forward_pre_hook(
        lambda *_: seen.update(each.fp32_precision for each in operations)
    )
    slots = np.arange(9, dtype=np.int32)
    backend.allocate(9)
    backend.forward([Segment(slots, slots, 0)])
    log_sum_exps(backend, slots)
    assert seen == {"ieee"}
    assert [each.fp32_precision for each in operations] == before
    assert torch.get_float32_matmul_precision() == "medium"

    # The reference runs under the program's settings, on the CPU.
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    assert_agrees(backend, folder_of(name), tolerance=2e-4)
