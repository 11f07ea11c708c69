"""The pieces of a stream. Choices with one history share a writer, as they share a branch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from logitd._engine.job import Scores
from logitd._engine.jobs.generation import Output
from logitd._interface.service import Json
from logitd._serving.generation.choices import Style, Writer


@dataclass(slots=True)
class _Branch:
    write: Writer
    choices: int
    past: list[Output] = field(default_factory=list)
    """What a fork's new writer must be told. It is kept only while choices can still part."""
    length: int = 0


class _Prompt:
    """The branches of a prompt's choices that have not ended."""

    def __init__(self, style: Style, number: int) -> None:
        self._style = style
        self._number = number
        n = style.plan.request.n
        self._branch_of = np.zeros(n, np.int32)
        self._made = 0
        self.branches = {0: _Branch(style.writer(number), n)}

    def write(self, output: Output) -> Json | None:
        key = int(self._branch_of[output.choices[0]])
        if len(output.choices) < self.branches[key].choices:
            key = self._fork(self.branches[key], output)
        branch = self.branches[key]
        branch.length += len(output.tokens)
        if output.ending:
            self._style.plan.note_length(branch.length, output.ending)
            del self.branches[key]
        elif branch.choices > 1:
            branch.past.append(output._replace(choices=range(0)))
        else:
            branch.past.clear()
        return branch.write(output)

    def _fork(self, parent: _Branch, output: Output) -> int:
        write = self._style.writer(self._number)
        child = _Branch(write, len(output.choices), parent.past.copy(), parent.length)
        for earlier in parent.past:
            child.write(earlier)
        parent.choices -= child.choices
        self._made += 1
        self._branch_of[output.choices] = self._made
        self.branches[self._made] = child
        return self._made


class Stream:
    def __init__(self, style: Style) -> None:
        self._style = style
        self._prompts: dict[int, _Prompt] = {}
        self._early: dict[int, list[Output]] = {}
        self._opened = 0

    def pieces(self, prompt: int, value: Output | Scores) -> Iterator[tuple[Json, int]]:
        """Each with its number of entries. They are made as they are read."""
        style = self._style
        if isinstance(value, Scores):
            style.scores[prompt] = value
            for output in self._early.pop(prompt, ()):
                yield from self._output_pieces(prompt, output)
        elif style.plan.is_scored(prompt) and prompt not in style.scores:
            self._early.setdefault(prompt, []).append(value)
        else:
            yield from self._output_pieces(prompt, value)

    def _output_pieces(self, prompt: int, output: Output) -> Iterator[tuple[Json, int]]:
        style = self._style
        if prompt not in self._prompts:
            self._prompts[prompt] = _Prompt(style, prompt)
        piece = self._prompts[prompt].write(output)
        if piece is not None:
            yield from self._copies(prompt, output, piece)
        if not self._prompts[prompt].branches:
            del self._prompts[prompt]
            style.scores.pop(prompt, None)

    def _copies(self, prompt: int, output: Output, piece: Json) -> Iterator[tuple[Json, int]]:
        style, plan = self._style, self._style.plan
        entries = len(output.tokens) * plan.reporting.width
        if plan.reporting.echo or "prompt_token_ids" in piece or "prompt_logprobs" in piece:
            entries += plan.reporting.prompt_entries(len(plan.prompts[prompt]))
        first, opening = prompt * plan.request.n, style.opening()
        for number in output.choices:
            index = first + int(number)
            # The openai client files a chunk by its index, and cannot skip one.
            while opening and self._opened <= index:
                yield opening | {"index": self._opened}, 0
                self._opened += 1
            yield style.told_apart([piece | {"index": index}])[0], entries
