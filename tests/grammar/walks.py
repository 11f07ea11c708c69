"""Drives a constraint without a model."""

from functools import cache
from random import Random

import numpy as np

from tests.support.tiny import EOS


def allowed(constraint, tokenizer):
    row = np.zeros(tokenizer.size, np.float32)
    constraint.apply(row)
    return np.flatnonzero(np.isfinite(row)).tolist()


def spelled(tokenizer, tokens):
    return b"".join(tokenizer.token_bytes[token] for token in tokens).decode()


def can_produce(constraint, tokenizer, text):
    """Whether some path through the masks spells the text and then ends."""

    def search(state, rest):
        tokens = allowed(state, tokenizer)
        if not rest:
            return EOS in tokens
        for token in sorted(tokens, key=lambda token: -len(tokenizer.token_bytes[token])):
            data = tokenizer.token_bytes[token]
            if token != EOS and rest.startswith(data):
                child = state.copy()
                child.advance(token)
                if search(child, rest[len(data) :]):
                    return True
        return False

    return search(constraint.copy(), text.encode())


def accepts(constraint, tokenizer, text):
    """Whether the text's own tokens may be appended, and then end."""
    constraint = constraint.copy()
    for token in tokenizer.encode_fragment(text).tolist():
        if not constraint.allows(token):
            return False
        constraint.advance(token)
    return constraint.complete


def random_walk(constraint, tokenizer, seed, *, limit=400, favoured=b'"}]'):
    """Draws allowed tokens, more often those that close things. None if it does not finish."""
    random, weights = np.random.default_rng(seed), _weights(tokenizer, favoured)
    constraint, tokens = constraint.copy(), []
    while not constraint.exhausted:
        if len(tokens) == limit:
            return None
        candidates = allowed(constraint, tokenizer)
        mass = weights[candidates].cumsum()
        token = candidates[mass.searchsorted(random.random() * mass[-1])]
        if token == EOS:
            break
        constraint.advance(token)
        tokens.append(token)
    return spelled(tokenizer, tokens)


@cache
def _weights(tokenizer, favoured):
    return np.array([40.0 if len(d) == 1 and d in favoured else 1.0 for d in tokenizer.token_bytes])


def finished_walks(constraint, tokenizer, count, **options):
    walks = (random_walk(constraint, tokenizer, seed, **options) for seed in range(count))
    texts = [text for text in walks if text is not None]
    assert len(texts) >= count / 2
    return texts


def accepted(constraint, tokenizer, texts):
    return [text for text in texts if accepts(constraint, tokenizer, text)]


def check_retreats(start, tokenizer, seed, steps):
    """Walks back and forth at random, and compares each state with one reached directly."""
    random, constraint, tokens = Random(seed), start.copy(), []
    for _ in range(steps):
        if tokens and (tokens[-1] in tokenizer.eos_ids or random.random() < 0.15):
            count = random.randint(1, min(4, len(tokens)))
            constraint.retreat(count)
            del tokens[-count:]
        else:
            tokens.append(random.choice(allowed(constraint, tokenizer)))
            assert constraint.allows(tokens[-1])
            constraint.advance(tokens[-1])
        fresh = start.copy()
        for token in tokens:
            fresh.advance(token)
        assert allowed(constraint, tokenizer) == allowed(fresh, tokenizer)
        assert (constraint.complete, constraint.exhausted) == (fresh.complete, fresh.exhausted)
