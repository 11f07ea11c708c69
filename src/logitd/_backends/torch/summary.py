"""Reduces rows of logits where they lie, so that only a few numbers a row leave the device."""

import numpy as np
import torch
from torch import Tensor

from logitd._arrays import Doubles, Floats, Ids
from logitd._backends.base import Summary

_SPARE_CANDIDATES = 8


def summarise(logits: Tensor, k: int) -> Summary:
    # Not every device has float64, so the host takes the last step.
    peak = logits.amax(1, keepdim=True)
    total = (logits - peak).exp_().sum(1)
    log_sum_exp = _doubles(peak[:, 0]) + np.log(_doubles(total))
    return Summary(log_sum_exp, *_likeliest(logits, log_sum_exp, k))


def to_logprobs(logits: Tensor, log_sum_exp: Doubles) -> Floats:
    logprobs = np.empty(logits.shape, np.float32)
    # A row that overflowed is reported through its log-sum-exp.
    with np.errstate(invalid="ignore", over="ignore"):
        np.subtract(logits.cpu().numpy(), log_sum_exp[:, None], out=logprobs, dtype=np.float64)
    return logprobs


def divergence(reference: Tensor, logits: Tensor) -> Floats:
    """KL(reference || logits) for each row, by the sum that csrc/kernels/rows.h explains."""
    # Large logits would leave too few digits for their log-sum-exp.
    reference, logits = (each - each.amax(1, keepdim=True) for each in (reference, logits))
    shift = logits.logsumexp(1, keepdim=True) - reference.logsumexp(1, keepdim=True)
    p, q, u = reference.softmax(1), logits.softmax(1), logits - reference - shift
    near = p * u.square() * (1 / 2 + u * (1 / 6 + u / 24))
    far = torch.where(p > 0, q - p * (1 + u), q)
    return np.asarray(torch.where(u.abs() < 0.1, near, far).sum(1).cpu().numpy())


def _likeliest(logits: Tensor, log_sum_exp: Doubles, k: int) -> tuple[Ids, Floats]:
    """`topk` breaks ties in no fixed order, so fetch candidates until no tie reaches their end."""
    vocab_size = logits.shape[1]
    width = k + _SPARE_CANDIDATES
    while True:
        values, candidates = logits.topk(min(width, vocab_size))
        logprobs = to_logprobs(values, log_sum_exp)
        if k == 0 or width >= vocab_size or not (logprobs[:, k - 1] == logprobs[:, -1]).any():
            break
        width *= 4
    ids = candidates.cpu().numpy().astype(np.int32)
    order = np.lexsort((ids, -logprobs))[:, :k]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)


def _doubles(values: Tensor) -> Doubles:
    return np.asarray(values.cpu().numpy(), np.float64)
