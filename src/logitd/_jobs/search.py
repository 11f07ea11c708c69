"""Lets a program choose the branches: beam search, or a request's own sampler."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from logitd._jobs.branch import Rules
from logitd._jobs.generation import Generation, token_size
from logitd._jobs.grower import Branch, Grower, ancestor
from logitd._jobs.threaded import Question, ThreadedJob, Walk
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MAX_CHOICES, EntryBudget, Limits
from logitd._steering.program import MakeProgram, Op, Plan, ProgramError, Setup, sampler_error

# Forced tokens are scored in waves of about this many, so memory never holds tokens x vocabulary.
_POSITIONS_PER_WAVE = 96
# Raw, steered and shaped logprobs, and the next step's.
_ROW_BYTES_PER_ID = 16
_LOWEST_SCORE = float(np.finfo(np.float32).min)


class SearchJob(ThreadedJob):
    """When it ends well, `keep` is given the program's logs and result."""

    def __init__(
        self,
        generation: Generation,
        make_program: MakeProgram,
        limits: Limits,
        keep: Callable[[tuple[str, str | None]], None] | None = None,
    ) -> None:
        super().__init__()
        if generation.n > limits.max_sampler_rows:
            raise RequestError(
                f"n is {generation.n:,}, and the limit is {limits.max_sampler_rows:,} "
                "(--max-sampler-rows).",
                "n",
            )
        self._keep = keep
        self._generation = generation
        self._make_program = make_program
        self._limits = limits
        self._size = self._size_of(1, 0)

    @property
    def size(self) -> int:
        return self._size

    def _size_of(self, branches: int, tokens: int) -> int:
        generation = self._generation
        branch = _ROW_BYTES_PER_ID * generation.tokenizer.size + generation.prompt.nbytes
        branch += sum(constraint.size for constraint in generation.constraints)
        return branches * branch + tokens * (160 + token_size(generation.logprobs))

    def walk(self) -> Walk:
        generation = self._generation
        search = _Search(generation, self._limits, self)
        most_steps = 16 * generation.max_tokens + 64
        # The prompt comes first, so that a request that waits for it holds no sandbox.
        yield from search.consult_model()
        program, step = None, 0
        try:
            program = self.call_untrusted(self._make_program, search.setup)
            plan = program.step if program.trusted else partial(self.call_untrusted, program.step)
            for step in range(most_steps):
                search.follow(plan([search.grower.show(branch) for branch in search.live]))
                if step == 0 and generation.on_first_token:
                    generation.on_first_token()
                if not search.live:
                    break
                # It never falls, or a search would have to queue for its memory again.
                self._size = max(self._size, self._size_of(*search.extent()))
                yield from search.consult_model()
            else:
                raise ProgramError(f"used all its {most_steps:,} steps (16 x max_tokens + 64)")
            search.finish()
            if self._keep:
                self._keep((program.logs, program.result))
        except ProgramError as error:
            parts = [f"The sampler program failed at step {step}: it {error}."]
            if error.backtrace:
                parts += ["Backtrace:", error.backtrace]
            if program and program.logs:
                parts += ["Log:", program.logs]
            raise sampler_error("\n".join(parts)) from None
        finally:
            if program:
                program.close()


class _Search:
    """The branches that go on, the best that were handed in, and what has been sent of them."""

    def __init__(self, generation: Generation, limits: Limits, job: ThreadedJob) -> None:
        self._generation = generation
        self._limits = limits
        self._defer = job.defer
        self._rules = Rules(generation)
        self._start = len(generation.prompt)
        self.grower = Grower(generation, self._rules)
        self.setup = Setup(
            generation.prompt,
            self._rules.key & 0xFFFFFFFF,
            generation.tokenizer.eos_ids,
            generation.max_tokens,
            limits.max_sampler_rows,
        )
        self.live = [self.grower.root(stream) for stream in range(generation.n)]
        self._emitted: list[Branch] = []
        # Past every choice's number, so a fork's draws do not depend on `n`.
        self._new_streams = itertools.count(MAX_CHOICES)
        self._most_tokens = max(128, 2 * limits.max_sampler_rows) * generation.max_tokens
        self._appended = 0
        self._charged = 0
        self._sent = 0
        self._past_prompt = False

    def consult_model(self) -> Walk:
        """Score forced tokens, and find what follows each live branch.

        It yields at least once, which is where a cancelled search stops.
        """
        waiting = [branch for branch in self.live if _unknown(branch)]
        while True:
            share = max(1, _POSITIONS_PER_WAVE // max(1, len(waiting)))
            alike: dict[tuple[bytes, int], list[Branch]] = {}
            questions = []
            for branch in waiting:
                count = min(share, _unknown(branch))
                path = branch.path[: self._start + branch.scored + count - 1]
                group = alike.setdefault((path[self._start :].tobytes(), count), [])
                if not group:
                    questions.append(Question(path, count, self._seen(len(path))))
                group.append(branch)
            answers = yield questions
            self._past_prompt = True
            for group, found in zip(alike.values(), answers, strict=True):
                assert found.logprobs is not None
                arrived = []
                for branch in group:
                    if branch.scored + len(found.logprobs) > branch.history.length:
                        arrived.append(branch)
                    if branch.scored < branch.history.length:
                        self.grower.catch_up(branch, found.logprobs)
                if arrived:
                    last = found.logprobs[-1], found.log_sum_exp[-1]
                    next_logprobs = self.grower.next_logprobs(arrived[0], *last)
                    for branch in arrived:
                        branch.next_logprobs = next_logprobs
            if not (waiting := [branch for branch in waiting if _unknown(branch)]):
                return

    def extent(self) -> tuple[int, int]:
        """The distributions that the next step holds at once, and the tokens of all branches."""
        unknown = min(sum(map(_unknown, self.live)), _POSITIONS_PER_WAVE)
        tokens = sum(branch.history.length for branch in self.live + self._emitted)
        return max(len(self.live), unknown), tokens

    def follow(self, plan: Plan) -> None:
        """Make the next branches. To a program, each is a row."""
        # Forks are copied before any row changes. A row's first entry gets the row itself.
        named: set[int] = set()
        branches = []
        for entry in plan.entries:
            branch = self.live[entry.row]
            branches.append(self._fork(branch) if entry.row in named else branch)
            named.add(entry.row)

        self.live = []
        for entry, branch in zip(plan.entries, branches, strict=True):
            if 0 <= branch.history.length - entry.back < self._sent:
                raise ProgramError(
                    f"went back {entry.back:,} in row {entry.row}, into text that the stream has "
                    "sent. Raise hold"
                )
            draws = branch.draws
            self.grower.grow(branch, entry)
            self._appended += branch.draws - draws
            if self._appended > self._most_tokens:
                raise ProgramError(
                    f"appended more than {self._most_tokens:,} tokens over all rows "
                    f"({self._most_tokens // self._generation.max_tokens} x max_tokens)"
                )
            (self._emitted if entry.op == Op.EMIT else self.live).append(branch)
        if len(self.live) < len(branches):
            self._emitted.sort(key=lambda branch: (-branch.score, branch.stream))
            del self._emitted[self._generation.n :]
        self._count_entries()
        if self._generation.stream and self.live:
            self._send_shared(plan.hold)

    def finish(self) -> None:
        if not self._emitted:
            raise ProgramError("listed no row to go on with, and had emitted no row")
        for number, branch in enumerate(self._emitted):
            since = 0 if number else self._sent
            output = branch.history.output(np.array([number], np.int32), since)
            output = output._replace(ending=branch.ending, score=max(branch.score, _LOWEST_SCORE))
            self._defer(partial(self._generation.emit, output))

    def _seen(self, length: int) -> int:
        if self._past_prompt:
            return length
        return length - 1 if self._generation.prompt_scored else 0

    def _fork(self, branch: Branch) -> Branch:
        return dataclasses.replace(
            branch,
            sums=branch.sums.copy(),
            constraints=[constraint.copy() for constraint in branch.constraints],
            stream=next(self._new_streams),
        )

    def _count_entries(self) -> None:
        generation = self._generation
        if not generation.logprobs and not generation.budget:
            return
        held = self.live + self._emitted
        if generation.aggregate:
            held = list({branch.path[self._start :].tobytes(): branch for branch in held}.values())
        lengths = sorted(branch.history.length for branch in held)
        # Rows that will not be choices hold their alternatives in memory too.
        EntryBudget(self._limits.max_entries).spend(sum(lengths) * (generation.logprobs or 0))
        if generation.budget and (longest := sum(lengths[-generation.n :])) > self._charged:
            self._defer(partial(self._rules.charge, longest - self._charged))
            self._charged = longest

    def _send_shared(self, hold: int) -> None:
        first, *others = branches = self.live + self._emitted
        shared = min(branch.history.length for branch in branches)
        for branch in others:
            unsent = slice(self._start + self._sent, self._start + shared)
            (differences,) = np.nonzero(first.path[unsent] != branch.path[unsent])
            if len(differences):
                shared = self._sent + int(differences[0])
        # A last token goes out with its ending, and a forced one with its logprob.
        ready = min(first.scored, first.history.length - bool(first.history.ending))
        if (length := min(shared - hold, ready)) > self._sent:
            output = ancestor(first.history, length).output(np.zeros(1, np.int32), self._sent)
            self._defer(partial(self._generation.emit, output))
            self._sent = length


def _unknown(branch: Branch) -> int:
    """How many distributions the row lacks: one before each unscored token, and one if live."""
    lacks_next = not branch.history.ending and branch.next_logprobs is None
    return branch.history.length - branch.scored + lacks_next
