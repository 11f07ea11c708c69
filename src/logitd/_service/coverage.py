"""What the choices of a loglikelihood reply come to together."""

from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._service.base import Json
from logitd._service.shares import shares


def add_probabilities(choices: list[Json]) -> float:
    """Gives each choice its share of their summed probability, and returns that sum."""
    probabilities, coverage = shares([choice["logprob"] for choice in choices])
    for choice, probability in zip(choices, probabilities, strict=True):
        choice["probability"] = probability
    return coverage


def warn_of_duplicates(choices: list[Json], warnings: Warnings) -> None:
    firsts: dict[tuple[str, ...], int] = {}
    for index, choice in enumerate(choices):
        if (first := firsts.setdefault(tuple(choice["tokens"]), index)) != index:
            warnings.add(
                "duplicate_continuations",
                f"Continuations {first} and {index} have the same tokens, {shown(choice['text'])}. "
                "Each counts in `coverage`, and takes a share of `probability`.",
            )
