import struct
import threading

import pytest

import logitd
from logitd._entrypoints.python.options import make_options
from logitd._opening import open_service
from tests.serving.helpers import folded
from tests.support.samplers import sampler

PROMPT = "The lighthouse keeper"
SAMPLE, TOKENS, TEXT, EMIT = range(4)
SMALL = {"backend": "cpu", "threads": 1, "cache_memory": "4MB", "max_sampler_fuel": 20_000_000}


def load(model, **options):
    return logitd.load(model, **SMALL | options)


def service(model, **options):
    """What `load` wraps, which also has the counters and the chunks of a stream."""
    return open_service(make_options(model, **SMALL | options))


def complete(lm, **body):
    defaults = {"prompt": PROMPT, "seed": 5, "max_tokens": 8, "return_token_ids": True}
    body = defaults | body
    if body.pop("stream", False):
        return folded(lm, body.pop("prompt"), **body)
    return lm.complete(**body)


def ids(reply):
    return [choice.token_ids for choice in reply.choices]


def unscored(reply):
    return [choice.model_dump(exclude={"score"}) for choice in reply.choices]


def scores_of(lm, tokenizer, tokens, k=0):
    """What scoring, which runs no program, says of some generated tokens."""
    prompt = tokenizer.encode(PROMPT).tolist()
    reply = lm.complete(prompt=prompt + tokens, echo=True, logprobs=k, max_tokens=0)
    logprobs = reply.choices[0].logprobs
    return logprobs.token_logprobs[len(prompt) :], logprobs.top_logprobs[len(prompt) :]


def failure(lm, **body):
    """The message of the `sampler_error` that this request must get."""
    with pytest.raises(logitd.RequestError) as caught:
        complete(lm, **body)
    assert (caught.value.status, caught.value.code) == (400, "sampler_error")
    return caught.value.message


def program_threads():
    return [thread for thread in threading.enumerate() if thread.name == "logitd-program"]


def store(offset, value):
    """WAT that sets a field of Ctx."""
    return f"(i32.store offset={offset} (local.get $ctx) (i32.const {value}))"


def set_logit(token, value, row=0):
    """WAT that sets a logit, if the row is live."""
    logits = f"(i32.load offset={28 * row + 8} (i32.load offset=60 (local.get $ctx)))"
    return f"(if {logits} (then (f32.store offset={4 * token} {logits} (f32.const {value}))))"


def at_step(step, body):
    return f"(if (i32.eq (i32.load offset=52 (local.get $ctx)) (i32.const {step})) (then {body}))"


def entry(row, op, data=b"", *, back=0, score=0.0, tag=0):
    if isinstance(data, list):
        return row, op, back, len(data), struct.pack(f"<{len(data)}I", *data), score, tag
    return row, op, back, len(data), data, score, tag


def scripted(plans, *, always=""):
    """A program that lists the given entries at the given steps, and is idle at the others."""
    memory, steps = bytearray(16), []
    for step, entries in plans.items():
        packed = b""
        for row, op, back, n, data, score, tag in entries:
            packed += struct.pack("<5IfI", row, op, back, n, len(memory), score, tag)
            memory += data
        copy = f"""(memory.copy (i32.load offset=68 (local.get $ctx))
                     (i32.const {len(memory)}) (i32.const {len(packed)}))"""
        steps.append(at_step(step, copy + store(64, len(entries))))
        memory += packed
    data = "".join(f"\\{byte:02x}" for byte in memory)
    return sampler(always + "".join(steps), declarations=f'(data (i32.const 0) "{data}")')


def spin(rounds):
    """Costs about 5 fuel a round."""
    return f"""(local.set $ctx (i32.const {rounds}))
      (loop (br_if 0 (local.tee $ctx (i32.sub (local.get $ctx) (i32.const 1)))))"""
