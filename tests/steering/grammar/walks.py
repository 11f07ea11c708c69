"""Drives a constraint without a model."""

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


def random_walk(constraint, tokenizer, seed, *, limit=400):
    """Draws allowed tokens, more often those that close things. None if it does not finish."""
    random = np.random.default_rng(seed)
    weights = np.array([40.0 if data and data in b'"}]' else 1.0 for data in tokenizer.token_bytes])
    constraint, tokens = constraint.copy(), []
    while not constraint.exhausted:
        if len(tokens) == limit:
            return None
        candidates = allowed(constraint, tokenizer)
        token = int(random.choice(candidates, p=weights[candidates] / weights[candidates].sum()))
        if token == EOS:
            break
        constraint.advance(token)
        tokens.append(token)
    return spelled(tokenizer, tokens)
