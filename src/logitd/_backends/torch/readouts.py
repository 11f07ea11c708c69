"""Reduces rows of logits where they lie, so that only a few numbers a row leave the device."""

import functools

import numpy as np
import torch
from torch import Tensor

from logitd._arrays import Doubles, Floats, Ids
from logitd._backends.readouts import (
    Divergences,
    HiddenStates,
    Measurements,
    Readouts,
    Summary,
    TokenLogits,
    WholeRows,
)
from logitd._backends.torch.devices import indices
from logitd._backends.torch.network import Network, TorchHead
from logitd._protocol.errors import RequestError

_SPARE_CANDIDATES = 8
# A processor makes its many passes over this many logits at a time, which stay in its cache.
_CACHED_LOGITS = 1 << 17


def fill(network: Network, states: Tensor, readouts: Readouts) -> None:
    """Fills readouts from a few slots' hidden states."""

    @functools.cache
    def head() -> tuple[Tensor, Doubles]:
        logits = network.logits(states)
        return logits, log_sum_exps(logits)

    for first, out in readouts:
        rows = slice(first, first + len(out[0]))
        if isinstance(out, TokenLogits):
            tokens = indices(out.tokens, states.device)
            _store(out.logits, network.token_logits(states[rows], tokens))
        elif isinstance(out, HiddenStates):
            if not network.is_cut:
                raise RequestError(
                    "This model's head cannot be run apart from its layers, so it can be a "
                    "candidate but not the reference.",
                    code="cannot_record",
                )
            _store(out.states, states[rows])
        else:
            logits, totals = head()
            _fill_from_logits(logits[rows], totals[rows], out)


def _fill_from_logits(
    logits: Tensor, log_sum_exp: Doubles, out: Summary | WholeRows | Measurements | Divergences
) -> None:
    match out:
        case Summary():
            summarise(logits, log_sum_exp, out)
        case WholeRows():
            _store(out.logprobs, logprobs_on_device(logits, log_sum_exp))
        case Measurements():
            measure(logits, log_sum_exp, out)
        case Divergences(nats, reference, states):
            expect = reference.on_device if isinstance(reference, TorchHead) else reference.logits
            expected = torch.as_tensor(expect(states), device=logits.device)
            if missing := logits.shape[1] - expected.shape[1]:
                expected = torch.nn.functional.pad(expected, (0, missing), value=-torch.inf)
            nats[:] = divergence(expected, logits)


def _store(out: Floats | Ids, values: Tensor) -> None:
    torch.from_numpy(out).copy_(values)


def log_sum_exps(logits: Tensor) -> Doubles:
    # Not every device has float64, so the host takes the last step.
    peak = logits.amax(1, keepdim=True)
    total = (logits - peak).exp_().sum(1)
    return np.asarray(_doubles(peak[:, 0]) + np.log(_doubles(total)))


def to_logprobs(logits: Tensor, log_sum_exp: Doubles) -> Floats:
    logprobs = np.empty(logits.shape, np.float32)
    # A row that overflowed is reported through its log-sum-exp.
    with np.errstate(invalid="ignore", over="ignore"):
        np.subtract(logits.cpu().numpy(), log_sum_exp[:, None], out=logprobs, dtype=np.float64)
    return logprobs


def logprobs_on_device(logits: Tensor, log_sum_exp: Doubles) -> Tensor:
    """Computes logprobs rounded as the top tokens are, so that the same ones tie."""
    if logits.device.type != "cuda":  # MPS has no float64.
        return torch.from_numpy(to_logprobs(logits, log_sum_exp)).to(logits.device)
    return (logits - torch.tensor(log_sum_exp[:, None], device=logits.device)).float()


def measure(logits: Tensor, log_sum_exp: Doubles, out: Measurements) -> None:
    device, (count, vocab_size), measures = logits.device, logits.shape, out.measures
    ids, sets = indices(measures.ids, device), [indices(each, device) for each in measures.sets]
    every_id = torch.arange(vocab_size, dtype=torch.int32, device=device)
    step = max(_CACHED_LOGITS // vocab_size, 1) if device.type == "cpu" else count
    for first in range(0, count, step):
        rows = slice(first, first + step)
        part, totals = logits[rows], log_sum_exp[rows]
        own = indices(out.tokens[rows], device)[:, None]
        logprobs = logprobs_on_device(part, totals)
        value = logprobs.gather(1, own)
        ahead = (logprobs > value) | ((logprobs == value) & (every_id < own.int()))
        log_masses = logprobs.new_empty(len(part), len(sets))
        for column, members in enumerate(sets):
            log_masses[:, column] = logprobs.index_select(1, members).logsumexp(1)
        entropy, variance = _moments(logprobs)
        out.logprobs[rows] = to_logprobs(part.gather(1, own), totals)[:, 0]
        out.id_logprobs[rows] = to_logprobs(part[:, ids], totals)
        _store(out.entropy[rows], entropy)
        _store(out.variance[rows], variance)
        _store(out.rank[rows], ahead.sum(1, dtype=torch.int32).add_(1))
        _store(out.log_masses[rows], log_masses.clamp_(max=0))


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


def summarise(logits: Tensor, log_sum_exp: Doubles, out: Summary) -> None:
    vocab_size, k = logits.shape[1], out.top_ids.shape[1]
    # `topk` breaks ties in no fixed order, so fetch candidates until no tie reaches their end.
    width = k + _SPARE_CANDIDATES
    while True:
        values, candidates = logits.topk(min(width, vocab_size))
        logprobs = to_logprobs(values, log_sum_exp)
        if k == 0 or width >= vocab_size or not (logprobs[:, k - 1] == logprobs[:, -1]).any():
            break
        width *= 4
    ids = candidates.cpu().numpy().astype(np.int32)
    order = np.lexsort((ids, -logprobs))[:, :k]
    out.log_sum_exp[:] = log_sum_exp
    out.top_ids[:] = np.take_along_axis(ids, order, 1)
    out.top_logprobs[:] = np.take_along_axis(logprobs, order, 1)


def _doubles(values: Tensor) -> Doubles:
    return np.asarray(values.cpu().numpy(), np.float64)
