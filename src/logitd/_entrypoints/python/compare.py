"""`logitd.compare`, and its result."""

import os
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from logitd._batch.compare.job import compare_texts
from logitd._batch.compare.models import Against
from logitd._entrypoints.python import inputs
from logitd._entrypoints.python.keywords import Cells, Tools
from logitd._entrypoints.python.options import make_options
from logitd._entrypoints.python.warn import warn
from logitd._protocol.replies import Reply, ReplyWarning
from logitd._scoring.windows import Windowing

ModelName = str | os.PathLike[str]


class Divergence(Reply):
    """KL(reference || candidate) at a token, in nats. All are None if there are no tokens."""

    mean: float | None
    stderr: float | None = Field(description="Of the mean. None if the text is one window.")
    median: float | None
    p99: float | None
    max: float | None


class CandidateFigures(Reply):
    model: str
    bytes: int = Field(description="Of the files that hold its weights.")
    tokens: int
    kl: Divergence
    perplexity: float | None
    perplexity_ratio: float | None = Field(description="Its perplexity over the reference's.")
    top_agreement: float | None = Field(description="How often the likeliest tokens are the same.")


class Comparison(Reply):
    """As `logitd compare --json`."""

    reference: str
    reference_bytes: int
    reference_perplexity: float | None
    tokens: int
    window: int
    stride: int
    prefix_token: str
    prefix_token_id: int
    candidates: list[CandidateFigures]
    warnings: list[ReplyWarning] | None = None


def compare(
    reference: ModelName,
    candidates: ModelName | Iterable[ModelName],
    texts: Cells,
    *,
    context: Cells | None = None,
    tools: Tools | None = None,
    join: str | None = None,
    against_dtype: str | Iterable[str] | None = None,
    window: int | None = None,
    stride: int | None = None,
    prefix_token: str | int | None = None,
    **options: Any,
) -> Comparison:
    """Measure KL(reference || candidate) over the whole vocabulary, at every token of the texts.

    The models are named as for `load`, whose options this takes, and are loaded one at a time.
    The candidates run in each `against_dtype`, and if there are none, the reference does.
    Texts and chats are scored as by `lm.score`. One that fails raises `RequestError`.
    """
    if isinstance(candidates, str | os.PathLike) or not isinstance(candidates, Iterable):
        candidates = [candidates]
    given = inputs.scored_texts(texts, context, tools, join)
    settings = make_options(_name(reference), **options)
    windowing = Windowing(window, stride, prefix_token)
    dtypes = [against_dtype] if isinstance(against_dtype, str) else list(against_dtype or ())
    against = Against(list(map(_name, candidates)), dtypes)
    figures = compare_texts(settings, against, given, windowing)
    comparison = Comparison.model_validate(figures)
    warn(comparison.warnings)
    return comparison


def _name(model: ModelName) -> str:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"compare loads each model itself, so give its name or path, not {model!r}."
        )
    return os.fspath(model)
