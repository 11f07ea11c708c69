"""Random forks, backtracks and forced tokens, against a model of the rules made of plain lists."""

import random

import pytest

from tests.samplers.support import (
    EMIT,
    SAMPLE,
    TOKENS,
    complete,
    entry,
    scores_of,
    scripted,
    store,
)
from tests.support.tiny import EOS

MAX_TOKENS, STEPS, N = 9, 7, 3


def has_ended(tokens):
    return len(tokens) == MAX_TOKENS or EOS in tokens


def random_search(rng, likeliest):
    """Plans for each step, and the rows that they hand in, best first."""
    rows, plans, emitted = [[]] * N, {}, []
    for step in range(STEPS):
        plans[step], following = [], []
        for place in range(rng.randint(1, 5)):
            row = rng.randrange(len(rows))
            back = rng.choice([0, 0, rng.randint(0, len(rows[row]))])
            tokens, data = rows[row][: len(rows[row]) - back], []
            op = EMIT if step == STEPS - 1 else rng.choice([SAMPLE, TOKENS, EMIT][: 2 + place])
            if op == SAMPLE and (back or has_ended(tokens)):
                op = TOKENS
            if op == SAMPLE:
                tokens.append(likeliest(tokens))
            elif op == TOKENS and not has_ended(tokens):
                data = rng.choices([40, 41, 300, EOS], [4, 4, 4, 1], k=rng.randint(0, 5))
                for token in data:
                    tokens += [] if has_ended(tokens) else [token]
            score = rng.random()
            plans[step].append(entry(row, op, data, back=back, score=score))
            if op == EMIT:
                emitted.append((score, tokens))
            else:
                following.append(tokens)
        rows = following
    return plans, [tokens for _, tokens in sorted(emitted, reverse=True)]


@pytest.mark.parametrize("seed", range(30))
def test_the_choices_and_their_logprobs_follow_from_the_plans(lm, tokenizer, seed):
    prompt = complete(lm, max_tokens=1).choices[0].prompt_token_ids

    def likeliest(tokens):
        reply = complete(lm, prompt=prompt + tokens, temperature=0, max_tokens=1)
        return reply.choices[0].token_ids[0]

    plans, expected = random_search(random.Random(seed), likeliest)
    reply = complete(
        lm,
        sampler_wasm=scripted(plans, always=store(72, MAX_TOKENS)),
        n=N,
        max_tokens=MAX_TOKENS,
        temperature=0,
        logprobs=2,
        stream=bool(seed % 2),
    )
    assert [choice.token_ids for choice in reply.choices] == expected[:N]
    for choice in reply.choices:
        logprobs = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert logprobs == scores_of(lm, tokenizer, choice.token_ids, k=2)
