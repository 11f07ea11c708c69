"""The frequencies of RoPE, the rotary position embedding.

They are rounded to float32 at the steps where transformers rounds them, because a frequency's
error is multiplied by the position.
"""

import math
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from logitd._arrays import Floats
from logitd._backends.cpu.config import Config

# Decimal arithmetic is the same on every machine, unlike the C library's pow and log.
_EXACT = Context(prec=30)
_INHERITED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    """Multiplies the cosines and sines."""


def rope_settings(config: Config, parameters: object = None) -> Config:
    """Gathers the settings from where transformers 4 and 5 each put them."""
    parameters = parameters or config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(parameters, dict) or any(isinstance(v, dict) for v in parameters.values()):
        config.refuse("rope_parameters")
    inherited = {key: config.get(key) for key in _INHERITED}
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    return Config(config.model, {**inherited, **parameters, "rope_type": kind})


def rope(settings: Config, head_size: int) -> Rope:
    size = int(head_size * settings.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        settings.refuse("partial_rotary_factor")
    base = settings.number("rope_theta")
    if base <= 1:
        settings.reject("rope_theta", "above 1")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = [float(_EXACT.power(Decimal(base), Decimal(e))) for e in exponents.tolist()]
    periods = np.array(powers, np.float32)
    match settings.get("rope_type"):
        case "default":
            return Rope(_rounded(1 / periods))
        case "linear":
            return Rope(_rounded(1 / periods / settings.number("factor")))
        case "llama3":
            return _llama3(settings, np.reciprocal(periods))
        case "yarn":
            return _yarn(settings, periods, base)
    # `dynamic` and `longrope` follow the longest position in a batch, so nothing could be cached.
    settings.refuse("rope_type")


def _rounded(frequencies: ArrayLike) -> tuple[float, ...]:
    return tuple(np.asarray(frequencies, np.float32).tolist())


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))


def _trained_context(settings: Config) -> int:
    return settings.count(
        "original_max_position_embeddings", settings.count("max_position_embeddings")
    )


def _llama3(settings: Config, frequencies: Floats) -> Rope:
    factor, context = settings.number("factor"), _trained_context(settings)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    wavelengths = 2 * math.pi / frequencies
    slowed = np.where(wavelengths > context / low, frequencies / factor, frequencies)
    if high > low:
        kept = (context / wavelengths - low) / (high - low)
        blended = (1 - kept) * frequencies / factor + kept * frequencies
        slowed = np.where((kept >= 0) & (kept <= 1), blended, slowed)
    return Rope(_rounded(slowed))


def _yarn(settings: Config, periods: Floats, base: float) -> Rope:
    context, pairs = _trained_context(settings), len(periods)
    factor = settings.number("factor", settings.count("max_position_embeddings") / context)

    def pair_with(turns: float) -> float:
        return pairs * _log(context / (turns * 2 * math.pi)) / _log(base)

    low, high = (
        pair_with(settings.number(key, 0) or default)
        for key, default in (("beta_fast", 32), ("beta_slow", 1))
    )
    if settings.get("truncate") is not False:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - low) / ((high - low) or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    def amplitude(weight: float) -> float:
        return 0.1 * weight * _log(factor) + 1 if factor > 1 else 1

    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    usual = amplitude(above) / amplitude(below) if above and below else amplitude(1)
    return Rope(_rounded(frequencies), settings.number("attention_factor", usual))
