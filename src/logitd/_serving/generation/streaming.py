"""The pieces of a stream. Choices with one history share a writer, as they share a branch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from logitd._engine.job import Scores
from logitd._engine.jobs.generation import Output
from logitd._interface.service import Json
from logitd._serving.generation.formatter import Formatter, Writer


@dataclass(slots=True)
class _Branch:
    write: Writer
    choices: int
    past: list[Output] = field(default_factory=list)
    """What a fork's new writer must be told. It is kept only while choices can still part."""
    length: int = 0


class _PromptBranches:
    """The branches of a prompt's choices that have not ended."""

    def __init__(self, formatter: Formatter, number: int) -> None:
        self._formatter = formatter
        self._number = number
        n = formatter.prepared.request.n
        self._branch_of = np.zeros(n, np.int32)
        self._made = 0
        self.branches = {0: _Branch(formatter.writer(number), n)}

    def write(self, output: Output) -> Json | None:
        key = int(self._branch_of[output.choices[0]])
        if len(output.choices) < self.branches[key].choices:
            key = self._fork(self.branches[key], output)
        branch = self.branches[key]
        branch.length += len(output.tokens)
        if output.ending:
            self._formatter.prepared.note_length(branch.length, output.ending)
            del self.branches[key]
        elif branch.choices > 1:
            branch.past.append(output._replace(choices=range(0)))
        else:
            branch.past.clear()
        return branch.write(output)

    def _fork(self, parent: _Branch, output: Output) -> int:
        write = self._formatter.writer(self._number)
        child = _Branch(write, len(output.choices), parent.past.copy(), parent.length)
        for earlier in parent.past:
            child.write(earlier)
        parent.choices -= child.choices
        self._made += 1
        self._branch_of[output.choices] = self._made
        self.branches[self._made] = child
        return self._made


class Stream:
    def __init__(self, formatter: Formatter) -> None:
        self._formatter = formatter
        self._prompts: dict[int, _PromptBranches] = {}
        self._early: dict[int, list[Output]] = {}
        self._opened = 0

    def pieces(self, prompt: int, value: Output | Scores) -> Iterator[tuple[Json, int]]:
        """Yields the pieces for a job's result, each with its number of entries."""
        formatter = self._formatter
        if isinstance(value, Scores):
            formatter.scores[prompt] = value
            for output in self._early.pop(prompt, ()):
                yield from self._output_pieces(prompt, output)
        elif formatter.prepared.is_scored(prompt) and prompt not in formatter.scores:
            self._early.setdefault(prompt, []).append(value)
        else:
            yield from self._output_pieces(prompt, value)

    def _output_pieces(self, prompt: int, output: Output) -> Iterator[tuple[Json, int]]:
        formatter = self._formatter
        if prompt not in self._prompts:
            self._prompts[prompt] = _PromptBranches(formatter, prompt)
        piece = self._prompts[prompt].write(output)
        if piece is not None:
            yield from self._copies(prompt, output, piece)
        if not self._prompts[prompt].branches:
            del self._prompts[prompt]
            formatter.scores.pop(prompt, None)

    def _copies(self, prompt: int, output: Output, piece: Json) -> Iterator[tuple[Json, int]]:
        formatter, prepared = self._formatter, self._formatter.prepared
        entries = len(output.tokens) * prepared.logprobs.width
        if prepared.logprobs.echo or "prompt_token_ids" in piece or "prompt_logprobs" in piece:
            entries += prepared.logprobs.prompt_entries(len(prepared.prompts[prompt]))
        first, opening = prompt * prepared.request.n, formatter.opening()
        for number in output.choices:
            index = first + int(number)
            # The openai client files a chunk by its index, and cannot skip one.
            while opening and self._opened <= index:
                yield opening | {"index": self._opened}, 0
                self._opened += 1
            yield formatter.told_apart([piece | {"index": index}])[0], entries
