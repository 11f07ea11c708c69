"""Reduces rows of logits where they lie, so that only a few numbers a row leave the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from logitd._arrays import Doubles, Floats, Ids
from logitd._backends.base import Measured, Measures, Summary
from logitd._backends.torch.runner import indices

_SPARE_CANDIDATES = 8
# A processor makes its many passes over this many logits at a time, which stay in its cache.
_CACHED_LOGITS = 1 << 17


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


def logprobs_on_device(logits: Tensor, log_sum_exp: Doubles) -> Tensor:
    """Rounded as the top tokens are, so that the same ones tie."""
    if logits.device.type != "cuda":  # MPS has no float64.
        return torch.from_numpy(to_logprobs(logits, log_sum_exp)).to(logits.device)
    return (logits - torch.tensor(log_sum_exp[:, None], device=logits.device)).float()


def measure(
    logits: Tensor, log_sum_exp: Doubles, tokens: Ids, measures: Measures
) -> Iterator[Measured]:
    """The rows' measures, in parts."""
    device, (count, vocab_size) = logits.device, logits.shape
    ids, sets = indices(measures.ids, device), [indices(each, device) for each in measures.sets]
    every_id = torch.arange(vocab_size, dtype=torch.int32, device=device)
    step = max(_CACHED_LOGITS // vocab_size, 1) if device.type == "cpu" else count
    for first in range(0, count, step):
        part, totals = logits[first : first + step], log_sum_exp[first : first + step]
        own = indices(tokens[first : first + step], device)[:, None]
        logprobs = logprobs_on_device(part, totals)
        value = logprobs.gather(1, own)
        ahead = (logprobs > value) | ((logprobs == value) & (every_id < own.int()))
        log_masses = logprobs.new_empty(len(part), len(sets))
        for column, members in enumerate(sets):
            log_masses[:, column] = logprobs.index_select(1, members).logsumexp(1)
        entropy, variance = _moments(logprobs)
        yield Measured(
            to_logprobs(part.gather(1, own), totals)[:, 0],
            entropy.cpu().numpy(),
            variance.cpu().numpy(),
            ahead.sum(1, dtype=torch.int32).add_(1).cpu().numpy(),
            to_logprobs(part[:, ids], totals),
            log_masses.clamp_(max=0).cpu().numpy(),
        )


def _moments(logprobs: Tensor) -> tuple[Tensor, Tensor]:
    # The floor keeps 0 x infinity out of the sums.
    weights, surprisals = logprobs.exp(), logprobs.clamp(min=-1000).neg_()
    total = weights.sum(1)
    entropy = (weights * surprisals).sum(1) / total
    return entropy, surprisals.sub_(entropy[:, None]).square_().mul_(weights).sum(1) / total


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
