"""`logitd.Program`. Each of its names that has no underscore is public."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitd._engine.jobs.search import program
from logitd._engine.jobs.search.program import Op, PlanEntry
from logitd._samplers.python.rows import edited_row


class _Same:
    def __repr__(self) -> str:
        return "<the row's>"


_SAME: Any = _Same()


class Program(ABC):
    """A sampler that sees every row of a prompt, and may force text, backtrack, fork and rank.

    Define `step`, and pass an instance as `sampler=`. This one changes nothing::

        class Plain(logitd.Program):
            def step(self, rows, context):
                for row in rows:
                    yield row.emit() if row.ended else row.sample()

    Each prompt runs on its own `copy.copy` of the instance, so one serves any number of prompts
    and calls. Make a prompt's lists and dicts in `start`: those from `__init__` are shared.
    """

    def start(self, context: Program.Context) -> None:  # noqa: B027 - it is optional
        """Called once for each prompt, before its first step."""

    @abstractmethod
    def step(self, rows: Sequence[Program.Row], context: Program.Context) -> Iterable[Program.Move]:
        """Yield or return the moves that make the next step's rows.

        Two moves of one row fork it, and a row with none is dropped. The first step has `n` empty
        rows. When no row goes on, the `n` emitted rows with the highest scores are the choices.
        """

    @dataclass(eq=False, slots=True, kw_only=True)
    class Context:
        """One prompt's run. A program sets `hold` and `result`, and reads the rest."""

        prompt: list[int] = field(repr=False)
        vocabulary: Sequence[bytes] = field(repr=False)
        """Each id's bytes. It is as long as a row of logprobs."""
        eos_ids: tuple[int, ...]
        seed: int
        """32 bits from the request's seed and the prompt, for the program's own draws."""
        max_tokens: int
        max_rows: int
        step: int = 0
        hold: int = 0
        """Trailing tokens that a stream keeps back: the furthest that the program will go back."""
        result: str | None = None
        """Becomes the reply's `sampler_result`."""
        _lines: list[str] = field(default_factory=list, init=False, repr=False)

        def log(self, *values: object) -> None:
            """Add a line to the reply's `sampler_logs`, as `print` would write it."""
            self._lines.append(" ".join(map(str, values)) + "\n")

    class Move:
        """What becomes of a row. The methods of `Row` make one, and `step` must yield it."""

        __slots__ = ("_entry", "_shown")
        _entry: PlanEntry
        _shown: program.ProgramRow

        def __repr__(self) -> str:
            return f"<logitd.Program.Move of row {self._entry.row}>"

    class Row:
        """One sequence, as it stands at this step. The program may keep it, and write to it.

        A move hands the row's `score` and `state` on to the row that it makes, unless it is given
        others.
        """

        __slots__ = ("_index", "_shown", "ended", "ids", "logprob", "logprobs", "score", "state")
        _index: int
        _shown: program.ProgramRow

        ids: list[int]
        """The generated tokens."""
        logprobs: NDArray[np.float32]
        """Of the next token, after bias, penalties and masks. Empty once the row has ended."""
        ended: Literal["eos", "stop", "max_tokens", "content_filter"] | None
        """A row that has ended is shown once more, to be emitted or backed out of."""
        logprob: float
        """The sum of the raw logprobs of `ids`."""
        score: float
        """Ranks the emitted rows. It starts at 0."""
        state: Any
        """Anything of the program's. It starts as None, and forks share it, as it is not copied."""

        def sample(
            self, logprobs: ArrayLike | None = None, *, score: float = _SAME, state: Any = _SAME
        ) -> Program.Move:
            """Draw a token from `logprobs`, or else from the row's own as they now stand."""
            if self._shown.logits is None:
                raise ValueError("This row has ended, so it can only be emitted or go back.")
            try:
                row = edited_row(
                    self.logprobs if logprobs is None else logprobs, self._shown.logits
                )
            except ValueError as error:
                raise ValueError(f"Cannot sample from {error}.") from None
            return self._move(PlanEntry(self._index, Op.SAMPLE, logits=row), score, state)

        def append(
            self,
            tokens: str | Iterable[SupportsIndex],
            *,
            back: int = 0,
            score: float = _SAME,
            state: Any = _SAME,
        ) -> Program.Move:
            """Drop `back` tokens, then add ids, or a text that is tokenised on its own."""
            entry = PlanEntry(self._index, Op.TOKENS, self._distance(back))
            if isinstance(tokens, str):
                tokens.encode()  # Refuses half of a surrogate pair.
                return self._move(entry._replace(op=Op.TEXT, text=tokens), score, state)
            if isinstance(tokens, bytes | bytearray) or not isinstance(tokens, Iterable):
                raise TypeError(
                    f"append takes a str or a list of ids, not {type(tokens).__name__}."
                )
            ids = list(map(operator.index, tokens))
            if min(ids, default=0) < 0:
                raise ValueError(f"Token {min(ids)} is not in the vocabulary.")
            return self._move(entry._replace(tokens=ids), score, state)

        def back(self, count: int, *, score: float = _SAME, state: Any = _SAME) -> Program.Move:
            """Drop the last `count` tokens. With 0, the row is shown again as it is."""
            return self.append((), back=count, score=score, state=state)

        def emit(self, *, back: int = 0, score: float = _SAME) -> Program.Move:
            """Drop `back` tokens, then hand the row in as a candidate for a choice."""
            return self._move(PlanEntry(self._index, Op.EMIT, self._distance(back)), score, None)

        def __repr__(self) -> str:
            names = ("ids", "ended", "logprob", "score", "state")
            return f"Row({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

        def _distance(self, back: int) -> int:
            length = len(self._shown.tokens)
            if not 0 <= (back := operator.index(back)) <= length:
                raise ValueError(f"Cannot go back {back:,} tokens in a row of {length:,}.")
            return back

        def _move(self, entry: PlanEntry, score: float, state: Any) -> Program.Move:
            score = float(self.score if score is _SAME else score)
            if not score < math.inf:
                raise ValueError(f"A score cannot be {score}.")
            move = Program.Move()
            move._entry = entry._replace(score=score, tag=self.state if state is _SAME else state)
            move._shown = self._shown
            return move


Function = Callable[[list[int], NDArray[np.float32]], ArrayLike]
Sampler = Function | Program
