"""The arithmetic of int8 and int16 as docs/integers.md defines it, step by step in NumPy."""

import numpy as np
from scipy.linalg import hadamard

F = np.float32
LOG2_E = F(1.44269504089)


def fma(a, b, c):
    return (np.float64(a) * np.float64(b) + np.float64(c)).astype(F)


def rounded(x, limit, by_norm=False, in_powers=False):
    """The codes and the scale of each row, as one block."""
    largest = np.abs(x).max(-1, keepdims=True)
    is_zero, largest = largest < 2.0**-100, np.maximum(largest, F(2.0**-100))
    limit = F(limit)
    if by_norm:
        above = np.rint(np.abs(x) * (F(1023) / largest)).astype(np.int64) + 1
        norm = np.sqrt((above**2).sum(-1, keepdims=True).astype(F))
        limit = np.minimum(F(46000) * F(1023) / norm, limit)
    scale, factor = largest / limit, limit / largest
    if in_powers:
        scale = np.exp2(np.ceil(np.log2(np.float64(largest * (F(1) / limit))))).astype(F)
        factor = 1 / scale
    return np.rint(x * factor).astype(np.int64) * ~is_zero, scale * ~is_zero


def rotated(x):
    """Of a block whose length is a multiple of 32. Also gives the size of its transforms."""
    n = x.shape[1]
    signs = [(-1) ** (i & i >> 1 & 0x55).bit_count() for i in range(n)]
    y = before = (x * np.array(signs, F)).reshape(len(x), -1, size := n & -n)
    for _ in range(size.bit_length() - 1):
        y = np.concatenate([y[..., ::2] + y[..., 1::2], y[..., ::2] - y[..., 1::2]], -1)
    np.testing.assert_allclose(y, before @ hadamard(size), atol=1e-5 * np.abs(y).max())
    return y.reshape(x.shape), size


def product(x, weights, dtype):
    """With float weights."""
    out = np.zeros((len(x), len(weights)), F)
    for first in range(0, x.shape[1], 256):
        blocks = [each[:, first : first + 256] for each in (x, weights)]
        a, b = (np.pad(each, [(0, 0), (0, -each.shape[1] % 32)]) for each in blocks)
        if dtype == "int8":
            (a, size), (b, _) = rotated(a), rotated(b)
            (a, a_scale), (b, b_scale) = rounded(a, 127), rounded(b, 127)
            b_scale = b_scale / F(size)
        else:
            (a, a_scale), (b, b_scale) = (rounded(each, 32767, by_norm=True) for each in (a, b))
        sums = a @ b.T
        assert np.abs(sums).max() < 2**31
        out = fma(sums.astype(F) * a_scale, b_scale.T, out)
    return out


def as_a_file_takes(x, dtype, block):
    """The values of inputs, once they are rounded for a format with blocks of this size."""
    limit, in_powers = (127, block > 32) if dtype == "int8" else (32767, False)
    codes, scales = rounded(x.reshape(-1, 32), limit, in_powers=in_powers)
    return (codes * np.float64(scales)).reshape(x.shape)


def _power_of_two(x):
    x = np.maximum(x, F(-100))
    whole = np.rint(x)
    result = F(0.00958285294)
    for term in 0.0559064262, 0.240240991, 0.693124175, 1:
        result = fma(result, x - whole, F(term))
    return np.where(x < -60, F(0), result * np.exp2(whole))


def _sum(x):
    lanes = np.zeros(8, F)
    for eight in np.pad(x, (0, -len(x) % 8)).reshape(-1, 8):
        lanes = lanes + eight
    while len(lanes) > 1:
        lanes = lanes[::2] + lanes[1::2]
    return lanes[0]


def attention(query, keys, values, scale):
    """Of one query on all of the keys, which have been centred."""
    query, query_scale = rounded(query, 32767, by_norm=True)
    keys, key_scales = rounded(keys, 32767, by_norm=True)
    values, value_scales = rounded(values, 32767)
    scores = (keys @ query).astype(F) * key_scales[:, 0] * (query_scale * (F(scale) * LOG2_E))
    stretches = []
    for stretch in range(0, len(keys), 512):
        top, total, out = np.finfo(F).min, F(0), np.zeros(len(query), F)
        for first in range(stretch, min(stretch + 512, len(keys)), 64):
            run = slice(first, first + 64)
            before, top = top, max(top, scores[run].max())
            kept, weights = _power_of_two(before - top), _power_of_two(scores[run] - top)
            whole = _sum(shares := weights * value_scales[run, 0])
            codes = np.rint(np.float64(shares) * np.float64(F(32704) / whole)).astype(np.int64)
            total = fma(total, kept, _sum(weights))
            out = fma((codes @ values[run]).astype(F), whole * (F(1) / F(32704)), out * kept)
        stretches.append((top, np.append(out, total)))
    top, sums = stretches[0]
    for later_top, later in stretches[1:]:
        before, top = top, max(top, later_top)
        sums = fma(later, _power_of_two(later_top - top), sums * _power_of_two(before - top))
    return sums[:-1] * (F(1) / sums[-1])
