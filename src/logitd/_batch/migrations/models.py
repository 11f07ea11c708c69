"""Recognises the model and the prefix token of a run that an earlier release began."""

import logging
from functools import partial
from importlib.metadata import version

from logitd._batch.runner import Runner
from logitd._interface.options import Options
from logitd._interface.service import Json, Service
from logitd._serving.catalog import digest, joint_identity
from logitd._serving.local import LocalService, find_model
from logitd._text.prefix import default_prefix

_RELEASES = ("0.1.0", "0.2.0")
# A fingerprint names the arithmetic that ran, but is hashed with the version of this library.
_LLGUIDANCE = [f"1.{minor}.{patch}" for minor in range(9, 30) for patch in range(20)]

logger = logging.getLogger("logitd")


def pinned_prefix(saved: Json, options: Options) -> int | None:
    """Find the default prefix token that a run began with, if that is not today's."""
    if saved.get("version") not in (1, 2, 3):
        return saved.get("pinned_prefix")
    if options.is_remote:
        return saved.get("prefix_token_id")
    _, tokenizer, template = find_model(options)
    before, now = tokenizer.start_ids[:1], default_prefix(tokenizer, template)[:1]
    was_chosen = saved.get("command") == "score" and saved["prefix_token"] is not None
    if before in ([], now) or was_chosen or saved.get("prefix_token_id", before[0]) != before[0]:
        return None
    logger.warning(
        "This run began when the default prefix token was %s, and keeps it. A new run has %s.",
        tokenizer.decode(before),
        tokenizer.decode(now),
    )
    return before[0]


def is_same_model(saved: Json, runner: Runner) -> bool | None:
    """Whether a run had the runner's model and options. None if its arithmetic is unknown."""
    if "release" in saved:
        return bool(saved["identity"] == runner.model.identity)
    return runner.apply(partial(_ran_on, saved)) if "identity" in saved else None


def _ran_on(saved: Json, service: Service) -> bool | None:
    """The identity of release 0.2 held --dtype as it was typed."""
    if not isinstance(service, LocalService):
        return bool(saved["identity"] == service.identity)

    def names(backend: str, numerics: str) -> bool:
        return any(
            "fp_" + digest(main, release, library, backend, numerics) == saved["system_fingerprint"]
            for release in _RELEASES
            for library in (version("llguidance"), *_LLGUIDANCE)
        )

    backend = service.backend
    for typed in None, "auto", backend.numerics.products:
        identities = service.sources.identities(typed, with_heads=False)
        if joint_identity(identities) == saved["identity"]:
            main = identities[service.model_name]
            if names("torch" if backend.numerics.library else "cpu", backend.kernel_version):
                return True
            if names("cpu", "cpu-1") or names("cpu", "cpu-bfloat16-1"):
                return False
            # Torch's own version is in there too, so after an upgrade only the flags can tell.
            return (backend.name == "torch" and typed == backend.numerics.products) or None
    return False
