"""The frequencies of RoPE, the rotary position embedding.

They are rounded to float32 at the steps where transformers rounds them, because a frequency's
error is multiplied by the position.
"""

import functools
import math
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from logitd._arrays import Floats
from logitd._models.config import Config

# Decimal arithmetic is the same on every machine, unlike the C library's pow and log.
_EXACT = Context(prec=30)
_FURTHEST = 1 << 24  # float32 holds each position up to here
_INHERITED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    """Multiplies the cosines and sines."""
    context: int | None = None
    """Where the scaling, and not `max_position_embeddings`, says how far the model reaches."""


def rope_settings(config: Config, parameters: object = None) -> Config:
    """Gathers the settings from where transformers 4 and 5 each put them."""
    parameters = parameters or config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(parameters, dict) or any(isinstance(v, dict) for v in parameters.values()):
        config.refuse("rope_parameters")
    inherited = {key: config.get(key) for key in _INHERITED}
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    return Config(config.model, {**inherited, **parameters, "rope_type": kind})


def rope(settings: Config, head_size: int) -> Rope:
    share = settings.number("partial_rotary_factor", 1)
    size = head_size if settings.get("rope_type") == "proportional" else int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        settings.refuse("partial_rotary_factor")
    base = settings.number("rope_theta")
    if base <= 1:
        settings.reject("rope_theta", "above 1")
    periods = np.array(_periods(base, size), np.float32)
    match settings.get("rope_type"):
        case "default":
            return Rope(_rounded(1 / periods))
        case "linear":
            return Rope(_rounded(1 / periods / settings.number("factor")))
        case "llama3":
            return _llama3(settings, np.reciprocal(periods))
        case "yarn":
            return _yarn(settings, periods, base)
        case "longrope" if settings.get("short_factor"):
            return _longrope(settings, periods)
        case "proportional":
            periods[int(share * size // 2) :] = np.inf
            return Rope(_rounded(1 / periods / settings.number("factor", 1)))
    # `dynamic` follows the longest position in a batch, so nothing could be cached.
    settings.refuse("rope_type")


@functools.lru_cache(maxsize=8)
def _periods(base: float, size: int) -> list[float]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return [float(_EXACT.power(Decimal(base), Decimal(e))) for e in exponents.tolist()]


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


def yarn_amplitude(factor: float, mscale: float) -> float:
    return 0.1 * mscale * _log(factor) + 1 if factor > 1 else 1


def usual_yarn_amplitude(factor: float, mscale: float, mscale_all_dim: float) -> float:
    """YaRN's attention factor, where the config states none. Zero stands for an absent setting."""
    if mscale and mscale_all_dim:
        return yarn_amplitude(factor, mscale) / yarn_amplitude(factor, mscale_all_dim)
    return yarn_amplitude(factor, 1)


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
    usual = usual_yarn_amplitude(
        factor, settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    )
    # Publishers leave max_position_embeddings as it was when they tell users to turn YaRN on.
    reach = max(settings.count("max_position_embeddings"), min(int(context * factor), _FURTHEST))
    return Rope(_rounded(frequencies), settings.number("attention_factor", usual), reach)


def _longrope(settings: Config, periods: Floats) -> Rope:
    """Reads LongRoPE up to the trained context, past which earlier tokens would change."""
    factors = settings.get("short_factor")
    numbers = isinstance(factors, list) and all(isinstance(f, int | float) for f in factors)
    if not numbers or len(factors) != len(periods) or min(factors) <= 0:
        settings.reject("short_factor", f"a list of {len(periods)} positive numbers")
    context, stated = _trained_context(settings), settings.count("max_position_embeddings")
    factor = settings.number("factor", stated / context)
    usual = math.sqrt(1 + _log(factor) / _log(context)) if min(factor, context) > 1 else 1
    frequencies = _rounded(1 / (np.array(factors, np.float32) * periods))
    return Rope(frequencies, settings.number("attention_factor", usual), min(context, stated))
