"""Turns outputs into the choices of a reply. Completions and chat each have a formatter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from logitd._engine.job import Scores
from logitd._engine.jobs.generation import Ending, Output, Outputs
from logitd._interface.service import Json
from logitd._serving.generation.cutting import Released, StopBuffer
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.task import finite

Writer = Callable[[Output], Json | None]
"""Turns one history's outputs into the pieces of its stream. None means nothing to send yet."""

FINISH_REASONS: dict[Ending | None, str | None] = {None: None}
FINISH_REASONS.update({ending: ending.finish_reason for ending in Ending})


def likeliest(scores: Scores, k: int) -> Iterator[tuple[list[int], list[float]]]:
    """The ids and logprobs of each place's top k, less those that the model rules out."""
    for ids, logprobs in zip(
        scores.top_ids[:, :k].tolist(), scores.top_logprobs[:, :k].tolist(), strict=True
    ):
        while logprobs and logprobs[-1] == -math.inf:
            del ids[-1], logprobs[-1]
        yield ids, logprobs


class Formatter(ABC):
    id_prefix: str
    kind: str
    chunk_kind: str
    entry_bytes: int
    """About what a rendered entry takes, as objects and as JSON."""

    def __init__(self, prepared: PreparedRequest) -> None:
        self.prepared = prepared
        self.logprobs = prepared.logprobs
        self.scores: dict[int, Scores] = {}
        """Of each scored prompt, by its number."""
        self._stop_tokens = frozenset(prepared.request.stop_token_ids)

    @abstractmethod
    def choices(self, prompts: Sequence[int], outputs: Outputs) -> list[Json]:
        """A whole choice for each output, given its prompt's number. Its index is yet to be set."""

    @abstractmethod
    def writer(self, prompt: int) -> Writer: ...

    def told_apart(self, choices: list[Json]) -> list[Json]:
        """Gives indexed choices or pieces whatever else must differ by index, such as call ids."""
        return choices

    def opening(self) -> Json | None:
        """The piece that each choice's stream starts with, if there is such a piece."""
        return None

    def shared_fields(self) -> Json:
        """What the reply has of its prompt apart from the choices, once that has been scored."""
        return {}

    def prompt_logprobs(self, prompt: int) -> Json:
        """The `prompt_logprobs` field, in vLLM's shape, or nothing if it was not asked for."""
        if (k := self.logprobs.prompt_alternatives) is None:
            return {}
        names, places = self.prepared.model.vocabulary.names, list[Json | None]([None])
        if (scores := self.scores.get(prompt)) is not None:
            tokens = self.prepared.prompts[prompt][1:].tolist()
            own = zip(tokens, finite(scores.logprobs), scores.rank.tolist(), strict=True)
            for first, (ids, logprobs) in zip(own, likeliest(scores, k), strict=True):
                places.append(
                    {
                        str(token): {"logprob": value, "rank": rank, "decoded_token": names[token]}
                        for token, value, rank in (first, *zip(ids, logprobs, count(1)))
                    }
                )
        return {"prompt_logprobs": places}

    def stop_reason(self, output: Output) -> Json:
        """The `stop_reason` field, if one of `stop_token_ids` ended the output."""
        ended = output.ending is Ending.EOS and output.tokens[-1] in self._stop_tokens
        return {"stop_reason": output.tokens[-1]} if ended else {}

    def stop_buffer(self) -> StopBuffer:
        prepared = self.prepared
        return StopBuffer(prepared.spellings, prepared.stops, prepared.request.min_tokens)

    def bare_texts(self, outputs: Outputs) -> list[str] | None:
        """The choices' texts if they have nothing else, which makes a million draws quick."""
        prepared = self.prepared
        if self.logprobs.alternatives is not None or self.logprobs.prompt_entries(1):
            return None
        if prepared.searches or prepared.stops is not None or self._stop_tokens:
            return None
        spell, join = prepared.model.vocabulary.spellings.__getitem__, b"".join
        if any(outputs.overruns):
            return [self.released(each)[2].decode("utf-8", "replace") for each in outputs.rows()]
        return [join(map(spell, tokens)).decode("utf-8", "replace") for tokens in outputs.tokens]

    def released(self, output: Output) -> Released:
        if self.prepared.stops is None:
            data = b"".join(map(self.prepared.spellings.__getitem__, output.tokens))
            return output.tokens, output.entries, data[: len(data) - output.overrun]
        return self.stop_buffer().release(output)
