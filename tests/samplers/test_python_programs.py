"""`logitd.Program`, against WASM programs and beam search that do the same."""

import random

import numpy as np
import pytest

import logitd
from tests.samplers.support import (
    EMIT,
    PROMPT,
    SAMPLE,
    TEXT,
    TOKENS,
    complete,
    entry,
    failure,
    ids,
    scripted,
    unscored,
)
from tests.serving.helpers import refusal


class Steps(logitd.Program):
    """Calls the given functions at the given steps, and is idle at the others."""

    def __init__(self, functions=None, always=None):
        self.functions, self.always = functions or {}, always

    def step(self, rows, context):
        if function := self.functions.get(context.step, self.always):
            return function(rows, context)
        return idle(rows, context)


def idle(rows, _):
    return [row.emit() if row.ended else row.sample() for row in rows]


def test_a_program_that_does_nothing_changes_no_token(lm):
    body = {"n": 4, "logprobs": 2, "stop": "e"}
    assert unscored(complete(lm, **body, sampler=Steps())) == unscored(complete(lm, **body))


@pytest.mark.parametrize("seed", range(12))
def test_random_moves_give_what_they_give_in_wasm(lm, seed):
    draw, plans = random.Random(seed), {}

    def wander(rows, context):
        plans[context.step] = listed = []
        for _ in range(draw.randint(1, 4)):
            row = rows[index := draw.randrange(len(rows))]
            score, back = float(draw.randrange(-9, 9)), draw.randint(0, len(row.ids))
            op = draw.choice([SAMPLE, TOKENS, TEXT, EMIT])
            if row.ended or op == EMIT:
                listed.append(entry(index, EMIT, back=back, score=score))
                yield row.emit(back=back, score=score)
            elif op == SAMPLE:
                listed.append(entry(index, SAMPLE, score=score))
                yield row.sample(score=score)
            elif op == TEXT:
                listed.append(entry(index, TEXT, " né".encode(), back=back, score=score))
                yield row.append(" né", back=back, score=score)
            else:
                tokens = [draw.randrange(30, 90) for _ in range(draw.randrange(3))]
                listed.append(entry(index, TOKENS, tokens, back=back, score=score))
                yield row.append(np.array(tokens, int), back=back, score=score)

    body = {"n": 3, "logprobs": 1, "seed": seed}
    reply = complete(lm, **body, sampler=Steps(dict.fromkeys(range(8), wander)))
    assert reply.choices == complete(lm, **body, sampler_wasm=scripted(plans)).choices


def test_forks_and_scores_make_a_beam_search(lm):
    def beam(rows, context):
        if rows[0].ended:
            return [row.emit() for row in rows]
        totals = [
            (row.score + logprob, token, row)
            for row in (rows if context.step else rows[:1])
            for token, logprob in enumerate(row.logprobs)
        ]
        totals.sort(key=lambda total: -total[0])
        return [row.append([token], score=total) for total, token, row in totals[:3]]

    body = {"n": 3, "max_tokens": 5, "ignore_eos": True}
    expected = complete(lm, **body, num_beams=3, length_penalty=0)
    assert complete(lm, **body, sampler=Steps(always=beam)).choices == expected.choices


def test_a_program_is_told_of_the_request_and_of_each_row(lm, tokenizer):
    seen = []

    def watch(rows, context):
        seen.append((rows[0], context))
        if context.step:
            return idle(rows, context)
        return [rows[0].sample(score=2.5, state={"any": "thing"})]

    (choice,) = complete(lm, sampler=Steps(always=watch), max_tokens=2, logprobs=0).choices
    (first, context), _, (last, _) = seen
    assert (context.prompt, context.eos_ids) == (lm.tokenize(PROMPT), tokenizer.eos_ids)
    assert list(context.vocabulary) == lm.vocabulary
    assert (context.max_tokens, context.max_rows, context.step) == (2, 64, 2)
    assert repr(first) == "Row(ids=[], ended=None, logprob=0.0, score=0.0, state=None)"
    assert (last.ids, last.ended, len(last.logprobs)) == (choice.token_ids, "max_tokens", 0)
    assert (last.score, choice.score, last.state) == (2.5, 2.5, {"any": "thing"})
    assert last.logprob == sum(choice.logprobs.token_logprobs)


def test_a_move_takes_the_logprobs_as_they_stand(lm):
    def fork(rows, _):
        for token in 50, 60:
            rows[0].logprobs[:] = -np.inf
            rows[0].logprobs[token] = 0
            moves.append(rows[0].sample())
        return [*moves, rows[1].sample()]

    moves = []
    reply = complete(lm, sampler=Steps({0: fork}), n=3, max_tokens=1)
    assert ids(reply) == [[50], ids(complete(lm, n=2, max_tokens=1))[1], [60]]


def test_each_prompt_runs_on_a_copy_and_has_its_own_notes(lm):
    class Counting(logitd.Program):
        steps = 0

        def start(self, context):
            context.log("prompt of", len(context.prompt))

        def step(self, rows, context):
            self.steps += 1
            context.result = f"{self.steps} steps"
            return idle(rows, context)

    program = Counting()
    for _ in range(2):
        reply = complete(lm, prompt=[[5, 6], [7]], max_tokens=3, ignore_eos=True, sampler=program)
        assert reply.sampler_logs == ["prompt of 2\n", "prompt of 1\n"]
        assert reply.sampler_result == ["4 steps"] * 2


def test_the_seed_is_reported_even_when_the_draws_are_greedy(lm):
    def by_seed(rows, context):
        return [rows[0].append(str(context.seed))]

    body = {"sampler": Steps({0: by_seed}), "temperature": 0}
    first, second = complete(lm, **body, seed=None), complete(lm, **body, seed=None)
    assert ids(second) != ids(first) == ids(complete(lm, **body, seed=first.seed))


def setting(name, value):
    def step(rows, context):
        setattr(context, name, value)
        return idle(rows, context)

    return step


def endless(rows, _):
    while True:
        yield rows[0].emit()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda rows, _: None, "returned None from step"),
        (lambda rows, _: rows[0].sample(), "type Move from step"),
        (lambda rows, _: rows, "type Row in place of a move"),
        (lambda rows, _: [], "had emitted no row"),
        (lambda rows, _: [rows[0].sample()] * 65, "--max-sampler-rows"),
        (endless, "--max-sampler-rows"),
        (lambda rows, _: [rows[0].back(0)], "used all its 192 steps"),
        (lambda rows, _: [rows[0].append([2**70])], "not in the vocabulary"),
        (lambda rows, _: [rows[0].append("z")], "grammar"),
        (setting("hold", -1), "hold to -1"),
        (setting("hold", 1.5), "hold to 1.5"),
        (setting("result", {}), "result to a value of type dict"),
    ],
)
def test_a_broken_rule_is_a_sampler_error(lm, step, cause):
    error = refusal(complete, lm, sampler=Steps(always=step), regex="a+")
    assert (error.code, error.param, cause in error.message) == ("sampler_error", "sampler", True)


def test_a_row_of_an_earlier_step_cannot_be_moved(lm):
    def stale(rows, context):
        context.log("so far")
        kept.append(rows[0])
        return [kept[0].sample()]

    kept = []
    assert failure(lm, sampler=Steps(always=stale)).endswith("step's.\nLog:\nso far\nso far\n")


@pytest.mark.parametrize(
    ("move", "error", "cause"),
    [
        (lambda row: row.sample(), ValueError, "has ended"),
        (lambda row: row.back(2), ValueError, "back 2 tokens in a row of 1"),
        (lambda row: row.emit(back=-1), ValueError, "back -1"),
        (lambda row: row.back(0.5), TypeError, "float"),
        (lambda row: row.append(7), TypeError, "list of ids, not int"),
        (lambda row: row.append(b"text"), TypeError, "not bytes"),
        (lambda row: row.append([-1]), ValueError, "Token -1"),
        (lambda row: row.append("\ud800"), UnicodeError, "surrogates"),
        (lambda row: row.emit(score=np.nan), ValueError, "score cannot be nan"),
        (lambda row: row.emit(score=np.inf), ValueError, "score cannot be inf"),
        (lambda row: setattr(row, "logits", 0), AttributeError, "logits"),
    ],
)
def test_a_bad_move_raises_where_it_is_made(lm, move, error, cause):
    with pytest.raises(error, match=cause):
        complete(lm, sampler=Steps({1: lambda rows, _: [move(rows[0])]}), max_tokens=1)


def test_n_is_limited_to_the_rows(lm):
    assert "--max-sampler-rows" in refusal(complete, lm, sampler=Steps(), n=65).message
