"""What a Python sampler that changes nothing costs beside free decoding."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from benchmarks.decoding import SPEED, STEPS, decode_speed, short_prompts
from benchmarks.harness import Row, Setup, in_turn
from logitd import Program


class Idle(Program):
    def step(self, rows: Sequence[Program.Row], context: Program.Context) -> list[Program.Move]:
        return [row.emit() if row.ended else row.sample() for row in rows]


def idle(setup: Setup) -> Iterator[Row]:
    samplers = {
        "free decoding": None,
        "decode under an idle Python function": lambda ids, logprobs: logprobs,
        "decode under an idle Python program": Idle(),
    }
    passages = itertools.count()
    with setup.load(draft=False) as lm:

        def speed(sampler: object, _: int) -> float:
            prompts = short_prompts(setup, next(passages))
            return decode_speed(lm, prompts, STEPS, seed=1, ignore_eos=True, sampler=sampler)

        trials = {name: functools.partial(speed, sampler) for name, sampler in samplers.items()}
        speeds = in_turn(2 * setup.rounds, trials)
    free = speeds.pop("free decoding")
    for name, ours in speeds.items():
        yield Row(name, ours, SPEED, "free decoding", free, 0.9)
