"""Turns a request's `enumerate` or `particles` into jobs, and their findings into fields."""

import math
from collections.abc import Callable
from dataclasses import replace

from logitd import _native
from logitd._engine.job import Job
from logitd._engine.jobs.conditional.enumeration import EnumerationJob, EnumerationResult
from logitd._engine.jobs.conditional.particles import Estimate, ParticleJob
from logitd._engine.jobs.conditional.target import LONGEST_OUTPUT
from logitd._engine.jobs.generation import Generation
from logitd._interface.service import Json
from logitd._protocol.requests import GenerationRequest
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model

_DEFAULT_NODES = 4096


class Conditioning:
    def __init__(self, request: GenerationRequest, model: Model, warnings: Warnings) -> None:
        limits, self._context = model.limits, model.max_context
        self._runs_on = request.language is not None and request.length_field is None
        self._particles = request.particles
        self._max_nodes = request.max_nodes or min(_DEFAULT_NODES, limits.max_nodes)
        what = "`max_nodes` is {}"
        limits.check("max_nodes", self._max_nodes, what, "max_nodes", "invalid_request")
        self._most_tokens = limits.max_entries
        self._warnings = warnings

    def job(self, generation: Generation, keep: Callable[[Json], None]) -> Job:
        """Makes a prompt's job, which gives `keep` its fields of the reply when it ends well."""
        if self._runs_on:
            # A limit that nobody asked for must not take the longer outputs out of the language.
            room = min(LONGEST_OUTPUT, self._context + 1 - len(generation.prompt))
            generation = replace(generation, max_tokens=room, enough_tokens=generation.max_tokens)

        def keep_estimate(estimate: Estimate) -> None:
            keep(estimate._asdict())

        def keep_result(result: EnumerationResult) -> None:
            if result.listed < generation.n and not result.proven:
                self._warnings.add(
                    "max_nodes_reached",
                    f"The search found fewer than `n` outputs within `max_nodes`, "
                    f"{self._max_nodes:,}. `unexplored` bounds any others.",
                )
            keep({"unexplored": result.unexplored, "proven": result.proven})

        if self._particles:
            return ParticleJob(generation, self._particles, self._most_tokens, keep_estimate)
        return EnumerationJob(generation, self._max_nodes, keep_result)


def weight_fields(logprob: float) -> Json:
    """An enumerated choice's fields. Positive weights can take a probability past any float."""
    probability = _native.exp(logprob)
    return {"probability": probability if math.isfinite(probability) else None, "logprob": logprob}
