"""The job that runs a search program, step by step."""

import itertools
from collections.abc import Callable
from functools import partial

from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.search.collectors import OrderedCollector, RankedCollector
from logitd._engine.jobs.search.frontier import Frontier
from logitd._engine.jobs.search.program import (
    MakeProgram,
    ProgramError,
    ProgramNotes,
    ProgramSetup,
    SearchProgram,
    sampler_error,
)
from logitd._engine.jobs.threaded import ThreadedJob, Walk
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits

# Raw, steered and shaped logprobs, and the next step's.
_ROW_BYTES_PER_ID = 16


class SearchJob(ThreadedJob):
    """Runs a program on one prompt. On success, `keep` is given its notes, if any."""

    size = 0

    def __init__(
        self,
        generation: Generation,
        make_program: MakeProgram,
        limits: Limits,
        keep: Callable[[ProgramNotes], None],
    ) -> None:
        super().__init__()
        self._keep = keep
        self._generation = generation
        self._make_program = make_program
        self._limits = limits
        self.size = self._size_of(1, 0)

    def _size_of(self, branches: int, tokens: int) -> int:
        generation = self._generation
        branch = _ROW_BYTES_PER_ID * generation.tokenizer.size + generation.prompt.nbytes
        branch += sum(constraint.size for constraint in generation.constraints)
        return branches * branch + tokens * (160 + generation.token_size)

    def walk(self) -> Walk:
        generation, rows = self._generation, self._limits.max_sampler_rows
        frontier = Frontier(generation, rows)
        seed, eos_ids = frontier.rules.key & 0xFFFFFFFF, generation.tokenizer.eos_ids
        setup = ProgramSetup(generation.prompt, seed, eos_ids, generation.max_tokens, rows)
        # The prompt comes first, so that a request that waits for it holds no sandbox.
        yield from frontier.consult_model()
        program, step = None, 0
        try:
            program = self.call_untrusted(self._make_program, setup)
            plan = program.step
            if program.field:
                plan = partial(self.call_untrusted, plan, holds_gil=program.holds_gil)
            kind = OrderedCollector if program.only_edits else RankedCollector
            collector = kind(frontier, self._limits, self)
            for step in itertools.count():
                collector.apply(plan([frontier.extender.show(branch) for branch in frontier.live]))
                if step == 0 and generation.on_first_token:
                    generation.on_first_token()
                if not frontier.live:
                    break
                # It never falls, or a search would have to queue for its memory again.
                self.size = max(self.size, self._size_of(frontier.distributions, collector.tokens))
                yield from frontier.consult_model()
            if notes := program.notes:
                self._keep(notes)
        except ProgramError as error:
            raise _failure(error, program, step) from None
        finally:
            if program:
                program.close()


def _failure(error: ProgramError, program: SearchProgram | None, step: int) -> RequestError:
    parts = [f"The sampler program failed at step {step}: it {error}."]
    if error.backtrace:
        parts += ["Backtrace:", error.backtrace]
    if program and (notes := program.notes) and notes.logs:
        parts += ["Log:", notes.logs]
    # Only a module can fail to start.
    return sampler_error("\n".join(parts), program.field if program else "sampler_wasm")
