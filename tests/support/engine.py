"""Drives the engine directly, with no service above it."""

import contextlib
import functools
from unittest import mock

import numpy as np

from logitd._backends.cpu.backend import CpuBackend
from logitd._backends.readouts import HiddenStates, Summary, TokenLogits, WholeRows
from logitd._engine.cache import CachePlan
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.group import Group
from logitd._engine.jobs.sample import SampleJob
from logitd._engine.jobs.score import ScoreJob
from logitd._engine.loop import Engine
from logitd._models.loading.locate import load_text, locate
from logitd._models.source import ModelSource


@functools.cache
def tokenizer_of(model):
    return load_text(locate(model, None), None, False)[0]


def ids(tokens):
    return np.array(tokens, np.int32)


def random_ids(length, seed=0):
    return ids(np.random.PCG64(seed).random_raw(length) % 400 + 3)


def cpu_backend(model, threads=1):
    return CpuBackend(ModelSource(locate(model, None)), threads)


def read(backend, slots, readout):
    """Fills one readout. A native `Network` will do for the backend."""
    backend.read(slots, [(0, readout)])
    return readout


def log_sum_exps(backend, slots):
    return read(backend, slots, Summary.empty(len(slots), 2)).log_sum_exp


def whole_rows(backend, slots):
    return read(backend, slots, WholeRows(backend.empty_rows(len(slots)))).logprobs


def token_logits(backend, slots, tokens):
    return read(backend, slots, TokenLogits(tokens, np.empty(len(slots), np.float32))).logits


def hidden_states(backend, slots, width):
    return read(backend, slots, HiddenStates(np.empty((len(slots), width), np.float32))).states


@contextlib.contextmanager
def running_engine(
    model, *, threads=1, slots=4096, states=16, batch_tokens=None, backend=None, **options
):
    """`states` counts only for a model that has recurrent state."""
    backend = backend or cpu_backend(model, threads)
    backend.batch_tokens = batch_tokens or backend.batch_tokens
    context = min(slots, options.pop("max_context", backend.max_context))
    plan = CachePlan(slots, states if backend.state_bytes else 0, context)
    with mock.patch("logitd._engine.loop.plan_cache", return_value=plan):
        engine = Engine(backend, **options)
    try:
        yield engine
    finally:
        engine.close()


def score(engine, paths, k=3, start=1):
    """The `Scores` of each path, all asked for as one request."""
    found = {}
    jobs = [
        ScoreJob(ids(path), start, k, functools.partial(found.__setitem__, index))
        for index, path in enumerate(paths)
    ]
    engine.submit(Group(jobs)).result()
    return [found[index] for index in range(len(paths))]


def bits(scores):
    return b"".join(column.tobytes() for column in scores)


def start_sampling(engine, model, prompt, **settings):
    """The job's future, and the list that its outputs go into."""
    outputs = []
    generation = Generation(
        prompt=ids(prompt), tokenizer=tokenizer_of(model), emit=outputs.append, **settings
    )
    return engine.submit(SampleJob(generation)), outputs


def by_choice(outputs):
    """The tokens and entries of each choice, in order."""
    choices = {}
    for output in outputs:
        listed = tuple(
            entry._replace(top_ids=list(entry.top_ids), top_logprobs=list(entry.top_logprobs))
            for entry in output.entries
        )
        for number in output.choices.tolist():
            tokens, entries = choices.get(number, ((), ()))
            choices[number] = tokens + output.tokens, entries + listed
    return [choices[number] for number in range(len(choices))]


def sample(engine, model, prompt, **settings):
    future, outputs = start_sampling(engine, model, prompt, **settings)
    future.result()
    return by_choice(outputs)
