"""Runs a caller's function or `Program` on the interface that all programs have."""

import copy
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np

from logitd._engine.budget.account import Account
from logitd._engine.jobs.search import program
from logitd._engine.jobs.search.program import (
    MakeProgram,
    Op,
    PlanEntry,
    ProgramError,
    ProgramNotes,
    ProgramRow,
    ProgramSetup,
    StepPlan,
)
from logitd._protocol.errors import RequestError, SamplerRaised
from logitd._samplers.python.public import Function, Program
from logitd._samplers.python.rows import described, edited_row

Result = TypeVar("Result")


def load_sampler(sampler: object, vocabulary: Sequence[bytes], account: Account) -> MakeProgram:
    """Prepare one request's programs."""
    if isinstance(sampler, Program):
        return functools.partial(_ProgramHost, sampler, vocabulary, _Caller(account))
    if isinstance(sampler, type):
        problem = f"the class {sampler.__name__}. Pass an instance of it"
    elif isinstance(sampler, str | bytes):
        problem = f"{type(sampler).__name__}. A WebAssembly module goes in `sampler_wasm`"
    elif inspect.iscoroutinefunction(sampler):
        problem = "an async function. It runs on a thread of its own, where it may block"
    elif not callable(sampler):
        problem = type(sampler).__name__
    else:
        return functools.partial(_FunctionHost, sampler, _Caller(account))
    raise RequestError(
        f"`sampler` should be a function (ids, logprobs) or a logitd.Program, not {problem}.",
        "sampler",
    )


class _Caller:
    """Makes one request's calls one at a time, so that a sampler need not be thread-safe."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._lock = threading.Lock()
        self._raised: BaseException | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        with self._lock:
            # Nothing can interrupt a call, but none begins once the request is over.
            self._account.check()
            if self._raised is None:
                try:
                    return function(*arguments)
                except BaseException as error:
                    self._raised = error
            raise SamplerRaised(self._raised)


class _FunctionHost(program.SearchProgram):
    field = "sampler"
    only_edits = True

    def __init__(self, function: Function, caller: _Caller, _: ProgramSetup) -> None:
        self._function = function
        self._caller = caller

    def step(self, rows: Sequence[ProgramRow]) -> StepPlan:
        return StepPlan([self._entry(index, row) for index, row in enumerate(rows)])

    def _entry(self, index: int, row: ProgramRow) -> PlanEntry:
        if row.logits is None:
            return PlanEntry(index, Op.EMIT)
        returned = self._caller.call(self._function, row.tokens.tolist(), row.logits.copy())
        try:
            return PlanEntry(index, Op.SAMPLE, logits=edited_row(returned, row.logits))
        except ValueError as error:
            raise ProgramError(f"returned {error}") from None


class _ProgramHost(program.SearchProgram):
    field = "sampler"

    def __init__(
        self, original: Program, vocabulary: Sequence[bytes], caller: _Caller, setup: ProgramSetup
    ) -> None:
        self._program = original
        self._caller = caller
        self._max_rows = setup.max_rows
        self._steps = 0
        self._context = Program.Context(
            prompt=setup.prompt.tolist(),
            vocabulary=vocabulary,
            eos_ids=setup.eos_ids,
            seed=setup.seed,
            max_tokens=setup.max_tokens,
            max_rows=setup.max_rows,
        )

    @property
    def notes(self) -> ProgramNotes:
        return ProgramNotes("".join(self._context._lines), self._context.result)

    def step(self, rows: Sequence[ProgramRow]) -> StepPlan:
        context = self._context
        context.step = self._steps
        shown = [self._show(index, row) for index, row in enumerate(rows)]
        moves = self._caller.call(self._moves, shown)
        self._steps += 1
        if not isinstance(context.hold, Integral) or context.hold < 0:
            raise ProgramError(f"set hold to {context.hold!r}, which is no number of tokens")
        if not isinstance(context.result, str | None):
            raise ProgramError(f"set result to {described(context.result)}, which is no str")
        return StepPlan(self._entries(moves, rows), int(context.hold))

    def _moves(self, rows: list[Program.Row]) -> object:
        """Runs the caller's step, and takes at most one move too many."""
        if not self._steps:
            self._program = copy.copy(self._program)
            self._program.start(self._context)
        moves = self._program.step(rows, self._context)
        if not isinstance(moves, Iterable):
            return moves
        return list(itertools.islice(moves, 2 * self._max_rows + 1))

    def _show(self, index: int, shown: ProgramRow) -> Program.Row:
        row = Program.Row()
        row._index, row._shown = index, shown
        row.ids = shown.tokens.tolist()
        row.logprobs = np.empty(0, np.float32) if shown.logits is None else shown.logits.copy()
        row.ended = cast(Any, shown.ended.name.lower()) if shown.ended else None
        row.logprob, row.score = shown.logprob, shown.score
        row.state = shown.tag if self._steps else None
        return row

    def _entries(self, moves: object, rows: Sequence[ProgramRow]) -> list[PlanEntry]:
        if not isinstance(moves, list):
            raise ProgramError(
                f"returned {described(moves)} from step, which should yield moves such as "
                "row.sample(), or return a list of them"
            )
        present = set(map(id, rows))
        for move in moves:
            if not isinstance(move, Program.Move):
                raise ProgramError(
                    f"gave {described(move)} in place of a move, such as row.sample()"
                )
            if id(move._shown) not in present:
                raise ProgramError("moved a row that is not one of this step's")
        entries = [move._entry for move in moves]
        going_on = sum(entry.op != Op.EMIT for entry in entries)
        if going_on > self._max_rows or len(entries) > 2 * self._max_rows:
            raise ProgramError(
                f"made too many moves: a step may have {2 * self._max_rows:,}, of which "
                f"{self._max_rows:,} go on (--max-sampler-rows)"
            )
        return entries
