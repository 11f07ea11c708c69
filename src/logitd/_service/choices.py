"""How a plan's outputs become the choices of a reply. Completions and chat each have a style."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from logitd._engine.job import Scores
from logitd._jobs.generation import Ending, Output
from logitd._service.base import Json
from logitd._service.cutting import Cutter, Released
from logitd._service.plan import Plan

Writer = Callable[[Output], Json | None]
"""Turns one history's outputs into the pieces of its stream. None means nothing to send yet."""

FINISH_REASONS: dict[Ending | None, str | None] = {None: None}
FINISH_REASONS.update({ending: ending.finish_reason for ending in Ending})


class Style(ABC):
    id_prefix: str
    kind: str
    chunk_kind: str
    counts_tokens = True
    entry_bytes: int
    """About what a rendered entry takes, as objects and as JSON."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.scores: dict[int, Scores] = {}
        """Of each echoed prompt, by its number."""

    @abstractmethod
    def choices(self, outputs: Sequence[tuple[int, Output]]) -> list[Json]:
        """A whole choice for each prompt's number and output. Its index is yet to be set."""

    @abstractmethod
    def writer(self, prompt: int) -> Writer: ...

    def told_apart(self, choices: list[Json]) -> list[Json]:
        """Choices or pieces that have their index, with whatever else must differ by it."""
        return choices

    def opening(self) -> Json | None:
        """The piece that each choice's stream starts with, if there is such a piece."""
        return None

    def cutter(self) -> Cutter:
        return Cutter(self.plan.model.spellings, self.plan.stops)

    def bare_texts(self, outputs: Sequence[tuple[int, Output]]) -> list[str] | None:
        """The choices' texts if they have nothing else, which makes a million draws quick."""
        plan = self.plan
        if plan.echo or plan.request.return_token_ids or plan.searches:
            return None
        if plan.alternatives is not None or plan.stops is not None:
            return None
        spell, join = plan.model.spellings.__getitem__, b"".join
        return [join(map(spell, output.tokens)).decode("utf-8", "replace") for _, output in outputs]

    def released(self, output: Output) -> Released:
        if self.plan.stops is None:
            spell = self.plan.model.spellings.__getitem__
            return output.tokens, output.entries, b"".join(map(spell, output.tokens))
        return self.cutter().release(output)
