import shutil

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

SMALL = {"backend": "cpu", "threads": 1, "cache_memory": "16MB"}


def edited(model, folder, edit):
    """A copy of a model in which `edit(name, tensor)` has replaced each tensor."""
    shutil.copytree(model, folder)
    file = str(folder / "model.safetensors")
    tensors = {name: edit(name, tensor) for name, tensor in sorted(load_file(file).items())}
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def with_noise(model, folder, scale):
    normal = np.random.default_rng(0).standard_normal
    return edited(model, folder, lambda _, x: x + scale * normal(x.shape, np.float32))


def divergence(reference_logits, logits):
    p, q = (log_softmax(np.asarray(x, np.float64), 1) for x in (reference_logits, logits))
    with np.errstate(invalid="ignore"):
        return np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum(1)
