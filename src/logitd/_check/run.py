"""Runs the tiny models against their pinned hashes, and times one of a real shape."""

import contextlib
import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from logitd._backends.cuda.device import UnusableGpuError
from logitd._check.families import CONFIGS, FILLED_IN, SIZES
from logitd._check.pinned import PINNED
from logitd._check.random_model import write_random_model
from logitd._interface.options import Options
from logitd._interface.service import Json, Route
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._protocol.errors import LoadError, LogitdError
from logitd._serving.local import LocalService

DTYPES = "float32", "int16", "int8"
TIMED_NAME = "SmolLM2-1.7B"
TIMED = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 8192,
}
_PROMPT_TOKENS, _MOST_PROMPTS, _DRAWN_TOKENS = 512, 64, 64
_ENOUGH_SECONDS = 1
_TINY_CACHE, _TIMED_CACHE = 4 << 20, 1 << 30


@dataclass
class FamilyResult:
    family: str
    dtype: str
    agrees: bool
    error: str | None = None


@dataclass
class Speeds:
    """In tokens a second. Decoding is of one stream, with no drafts."""

    dtype: str
    prefill: float | None = None
    decoding: float | None = None
    error: str | None = None


@dataclass
class CheckReport:
    backend: str
    notice: str
    results: list[FamilyResult] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """Why the backend refuses each family that it lacks."""
    speeds: list[Speeds] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(result.agrees for result in self.results)


def _ids(seed: int, *shape: int) -> list[Any]:
    raw = np.random.PCG64(seed).random_raw(shape)
    return list((raw % SIZES["vocab_size"]).tolist())


def _complete(service: LocalService, prompt: list[Any], **fields: Any) -> list[Json]:
    body = {"prompt": prompt, "add_bos": False, "ignore_eos": True, "return_token_ids": True}
    choices: list[Json] = service.submit(Route.COMPLETIONS, body | fields).result()["choices"]
    return choices


def digest(service: LocalService) -> str:
    """Of scoring paths that fork, and of sampling."""
    trunk = _ids(0, 70)
    prompts = [trunk, [*trunk[:66], 7, 8], [*trunk[:9], 5]]
    choices = [
        *_complete(service, prompts, max_tokens=0, echo=True, logprobs=25, measures=["entropy"]),
        *_complete(service, trunk, max_tokens=4, n=3, seed=1, logprobs=3),
    ]
    found = [
        (
            choice["token_ids"],
            listed["token_logprobs"],
            listed.get("entropy"),
            listed["top_logprobs"],
        )
        for choice in choices
        for listed in [choice["logprobs"]]
    ]
    return hashlib.sha256(json.dumps(found).encode()).hexdigest()[:12]


def tiny_options(options: Options, folder: Path, family: str) -> Options:
    """Writes that family's model, if it is not there."""
    if not (path := folder / family).exists():
        model_type, settings = CONFIGS[family]
        config = SIZES | FILLED_IN | {"model_type": model_type} | settings
        write_random_model(path, config, biases=True)
    return replace(options, model=str(path), cache_memory=_TINY_CACHE)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Each model would say what runs it."""
    log = logging.getLogger("logitd")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _start(options: Options) -> CheckReport:
    """Raises `LoadError` unless the backend starts in every dtype."""
    if options.backend == "torch":
        raise LoadError("The torch backend promises no bits to check. Choose cpu or cuda.")
    # `auto` gives an integer dtype only to an exact backend.
    with LocalService(replace(options, dtype="int8")) as service:
        report = CheckReport(service.backend.name, service.backend.notice)
    for dtype in DTYPES:
        with _quietly():
            LocalService(replace(options, backend=report.backend, dtype=dtype)).close()  # type: ignore[arg-type]
    return report


def _compare(options: Options, family: str, report: CheckReport) -> None:
    for dtype, pinned in zip(DTYPES, PINNED[family], strict=True):
        try:
            with LocalService(replace(options, dtype=dtype)) as service:
                report.results.append(FamilyResult(family, dtype, digest(service) == pinned))
        except (LogitdError, RuntimeError) as error:
            # A GPU that has stopped working must not pass for one that lacks a family.
            if isinstance(error, UnsupportedModelError) and not isinstance(error, UnusableGpuError):
                report.not_run[family] = str(error).replace(options.model, family)
                return
            report.results.append(FamilyResult(family, dtype, False, str(error)))


def _time(service: LocalService) -> tuple[float, float]:
    def seconds(prompt: list[Any], **fields: Any) -> float:
        start = time.perf_counter()
        _complete(service, prompt, **fields)
        return time.perf_counter() - start

    seconds(warm := _ids(0, 32), max_tokens=4)
    decoding = _DRAWN_TOKENS / seconds(warm, max_tokens=_DRAWN_TOKENS, seed=1)
    count = 1
    # Every logprob is computed, and no prompt has been seen before.
    scored = {"max_tokens": 0, "echo": True, "logprobs": 0}
    while (took := seconds(_ids(count, count, _PROMPT_TOKENS), **scored)) < _ENOUGH_SECONDS:
        if count == _MOST_PROMPTS:
            break
        count *= 2
    return count * _PROMPT_TOKENS / took, decoding


def _speeds(options: Options, dtype: str) -> Speeds:
    try:
        with LocalService(replace(options, dtype=dtype)) as service:
            return Speeds(dtype, *_time(service))
    except (LogitdError, RuntimeError) as error:
        return Speeds(dtype, error=str(error).replace(options.model, TIMED_NAME))


def check(options: Options, progress: Callable[[str], None]) -> CheckReport:
    with tempfile.TemporaryDirectory(prefix="logitd-check-") as temporary:
        folder = Path(temporary)
        report = _start(tiny_options(options, folder, "llama"))
        options = replace(options, backend=report.backend)  # type: ignore[arg-type]
        with _quietly():
            progress(f"Running {len(CONFIGS)} tiny models in {len(DTYPES)} dtypes.")
            for family in CONFIGS:
                _compare(tiny_options(options, folder, family), family, report)
            progress(f"Timing random weights in the shape of {TIMED_NAME}.")
            write_random_model(folder / "timed", TIMED, biases=False)
            cache = None if report.backend == "cuda" else _TIMED_CACHE
            timed = replace(options, model=str(folder / "timed"), cache_memory=cache, draft=False)
            report.speeds = [_speeds(timed, dtype) for dtype in DTYPES]
    return report
