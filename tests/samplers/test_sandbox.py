"""Broken programs get a `sampler_error` that says why, and harm nothing else."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import wasmtime

import logitd
from logitd._engine.budget.account import Budget
from logitd._interface.service import Route
from logitd._protocol.limits import Limits
from logitd._samplers.wasm import guest, sandbox
from logitd._samplers.wasm.sandbox import Sandbox, watch_steps
from tests.samplers.support import (
    EMIT,
    PROMPT,
    SAMPLE,
    TEXT,
    TOKENS,
    at_step,
    complete,
    entry,
    failure,
    load,
    program_threads,
    scripted,
    service,
    set_logit,
    spin,
    store,
    unscored,
)
from tests.support.samplers import assemble, encode, sampler
from tests.support.tiny import EOS, VOCAB_SIZE

FAR = 0xFFFFFFF0
LOOP = "(loop (br 0))"
GROW = "(loop (br_if 0 (i32.ne (memory.grow (i32.const 100)) (i32.const -1)))) unreachable"
BACK_FOR_EVER = """
(if (i32.load (i32.load offset=60 (local.get $ctx))) (then
  (i64.store offset=4 (i32.load offset=68 (local.get $ctx)) (i64.const 0x100000001))))
"""


def module(text):
    return encode(wasmtime.wat2wasm(f"(module {text})"))


def first_entry(op, n, data):
    fields = {4: op, 12: n, 16: data}
    next_0 = "(i32.load offset=68 (local.get $ctx))"
    return sampler(
        "".join(f"(i32.store offset={k} {next_0} (i32.const {v}))" for k, v in fields.items())
    )


REDO_LONG_TEXT = {
    step: [entry(row, TOKENS, [40 + row] * 7, back=7 if step else 0) for row in range(64)]
    for step in range(1, 4)
} | {0: [entry(0, TOKENS, [40] * 7)] * 64}

BROKEN = {
    "not wasm": (encode(b"(module)"), "not binary WebAssembly"),
    "cut short": (encode(assemble()[:-3]), "not valid"),
    "too large": (encode(assemble() + bytes(2 << 20)), "--max-sampler-size"),
    "import": (sampler(declarations='(import "wasi" "clock" (func))'), "imports 'wasi.clock'"),
    "no memory": (module(""), "export its memory"),
    "no alloc": (module('(memory (export "memory") 1)'), "sampler_v1_alloc(i32) -> i32"),
    "wrong type": (
        module('(memory (export "memory") 1) (func (export "sampler_v1_alloc") (param i32))'),
        "sampler_v1_alloc(i32) -> i32",
    ),
    "exports": (
        sampler(declarations="".join(f'(export "{i}" (func 0))' for i in range(1000))),
        "1,003 exports",
    ),
    "threads": (sampler("(drop (i32.atomic.load (i32.const 0)))"), "threads"),
    "relaxed simd": (
        sampler("(drop (i32x4.relaxed_trunc_f32x4_s (v128.const i64x2 0 0)))"),
        "relaxed SIMD",
    ),
    "gc": (sampler(declarations="(type (array i8))"), "gc"),
    "externref": (sampler(declarations="(table 1 externref)"), "gc"),
    "exceptions": (sampler(declarations="(tag)"), "exceptions"),
    "memory64": (sampler(memory="i64 1", alloc="(i32.const 16)"), "memory64"),
    "two memories": (sampler(declarations="(memory 1)"), "multiple memories"),
    "large memory": (sampler(memory="4097"), "--max-sampler-memory"),
    "large table": (sampler(declarations="(table 65537 funcref)"), "table"),
    "two tables": (sampler(declarations="(table 1 funcref) (table 1 funcref)"), "table"),
    "loop at start": (sampler(declarations=f"(func $s {LOOP}) (start $s)"), "fuel"),
    "loop in alloc": (sampler(alloc=LOOP + "(i32.const 0)"), "fuel"),
    "null block": (sampler(alloc="(i32.const 0)"), "null"),
    "small block": (sampler(alloc="(i32.const 16)"), "outside its memory"),
    "no pages": (sampler(alloc="(i32.const -1)", memory="0"), "outside its memory"),
    "loop": (sampler(at_step(2, LOOP)), "step 2: it spent its fuel"),
    "fill": (
        sampler("(loop (memory.fill (i32.const 0) (i32.const 0) (i32.const 65536)) (br 0))"),
        "fuel",
    ),
    "trap": (sampler("unreachable"), "unreachable"),
    "recursion": (sampler("(call $step (local.get $ctx))"), "stack overflow"),
    "grow": (sampler(GROW), "unreachable"),
    "load outside": (sampler(f"(drop (i32.load (i32.const {FAR})))"), "out of bounds"),
    "next outside": (sampler(store(68, FAR)), "next is 28 bytes"),
    "log outside": (sampler(store(76, 32) + store(80, FAR)), "log is 32 bytes"),
    "result outside": (sampler(store(84, 32) + store(88, FAR)), "result is 32 bytes"),
    "ids outside": (first_entry(TOKENS, 1 << 30, 16), "outside its memory"),
    "text outside": (first_entry(TEXT, 32, FAR), "outside its memory"),
    "long text": (first_entry(TEXT, 70_000, 0), "70,000 bytes of text"),
    "long result": (sampler(store(84, 1 << 21), memory="40"), "2,097,152 bytes"),
    "n_next": (sampler(store(64, 129)), "room for 128"),
    "rows": (scripted({0: [entry(0, SAMPLE)] * 65}), "--max-sampler-rows"),
    "row": (scripted({0: [entry(1, SAMPLE)]}), "row 1"),
    "op": (scripted({0: [entry(0, 4)]}), "op 4"),
    "id": (scripted({0: [entry(0, TOKENS, [VOCAB_SIZE])]}), f"token {VOCAB_SIZE}"),
    "huge id": (scripted({0: [entry(0, TOKENS, [2**32 - 1])]}), "not in the vocabulary"),
    "not utf-8": (scripted({0: [entry(0, TEXT, b"a\xff")]}), "not UTF-8"),
    "nan logit": (sampler(set_logit(7, "nan")), "token 7 in row 0 to NaN"),
    "inf logit": (sampler(set_logit(7, "inf")), "token 7 in row 0 to +inf"),
    "nan score": (scripted({0: [entry(0, EMIT, score=float("nan"))]}), "NaN"),
    "inf score": (scripted({0: [entry(0, EMIT, score=float("inf"))]}), "+inf"),
    "all masked": (
        sampler("".join(set_logit(token, "-inf") for token in range(VOCAB_SIZE))),
        "masked every token",
    ),
    "back too far": (scripted({2: [entry(0, TOKENS, back=3)]}), "back 3"),
    "back and sample": (scripted({2: [entry(0, SAMPLE, back=1)]}), "SAMPLE"),
    "sample the ended": (scripted({8: [entry(0, SAMPLE)]}), "has ended"),
    "extend the ended": (
        scripted({0: [entry(0, TOKENS, [EOS])], 1: [entry(0, TEXT, b"a")]}),
        "has ended",
    ),
    "nothing emitted": (scripted({3: []}), "emitted no row"),
    "back for ever": (sampler(BACK_FOR_EVER), "192 steps"),
    "tokens": (scripted(REDO_LONG_TEXT), "1,024 tokens"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_program_is_told_what_it_did(lm, name):
    program, cause = BROKEN[name]
    assert cause in failure(lm, sampler_wasm=program)


def test_requests_beside_broken_programs_give_their_usual_bits(tiny_model):
    bodies = [{"logprobs": 2, "max_tokens": 60, "n": 2, "seed": seed} for seed in range(8)]
    bodies[0]["sampler_wasm"] = sampler()
    with load(tiny_model) as lm, ThreadPoolExecutor(24) as pool:
        errors = [pool.submit(failure, lm, sampler_wasm=program) for program, _ in BROKEN.values()]
        beside = [unscored(complete(lm, **body)) for body in bodies]
        assert all(error.result() for error in errors)
    with load(tiny_model) as lm:
        assert beside == [unscored(complete(lm, **body)) for body in bodies]


def test_forced_text_must_obey_the_grammar_and_the_transitions(lm):
    program = scripted({0: [entry(0, TEXT, b"ab")]})
    assert "forbid" in failure(lm, sampler_wasm=program, regex="ac")
    transitions = {"states": {}, "weights": {"other": {"other": None}}}
    assert "forbid" in failure(lm, sampler_wasm=program, transitions=transitions)


def test_an_error_has_the_step_the_backtrace_and_the_log(lm):
    program = sampler(
        store(76, 2) + store(80, 16) + at_step(2, "(call $give_up)"),
        declarations='(data (i32.const 16) "hi") (func $give_up unreachable)',
    )
    first, *rest = failure(lm, sampler_wasm=program).split("\n")
    assert "step 2" in first
    assert [line.split()[0] for line in rest] == ["Backtrace:", "give_up", "step", "Log:", "hihihi"]


def test_only_the_end_of_a_long_log_is_kept(lm):
    fill = "(memory.fill (i32.const 0) (i32.load offset=52 (local.get $ctx)) (i32.const 60000))"
    program = sampler(fill + store(76, 60_000))
    logs = complete(lm, sampler_wasm=program, max_tokens=2).sampler_logs
    assert logs == "[114,464 earlier bytes dropped]\n" + "\1" * 5536 + "\2" * 60_000


def test_a_requests_prompts_share_its_fuel_and_its_room_for_logs(tiny_model):
    with load(tiny_model, max_sampler_fuel=10_000, max_body_size=100_000) as lm:
        for program, cause in (
            (sampler(spin(1500)), "the request's fuel"),
            (sampler(store(76, 500)), "--max-body-size"),
        ):
            body = {"sampler_wasm": program, "max_tokens": 100, "ignore_eos": True}
            assert complete(lm, **body).choices
            assert cause in failure(lm, **body, prompt=["a", "b", "c"])


def test_memory_grows_to_the_limit_and_no_further(tiny_model):
    # Traps unless the memory has exactly 16 pages. The log then lies in the last of them.
    program = sampler(
        """(loop (br_if 0 (i32.ne (memory.grow (i32.const 1)) (i32.const -1))))
           (if (i32.ne (memory.size) (i32.const 16)) (then unreachable))
           (i32.store8 (i32.const 0xfffff) (i32.const 33))"""
        + store(76, 1)
        + store(80, 0xFFFFF)
    )
    with load(tiny_model, max_sampler_memory="1MiB") as lm:
        assert complete(lm, sampler_wasm=program, max_tokens=2).sampler_logs == "!!!"
        assert "host's buffers" in failure(lm, sampler_wasm=program, sampler_args="x" * 2**20)


def test_nan_has_the_same_bits_on_every_machine(lm):
    program = sampler(
        """(f32.store (i32.const 16) (f32.const -nan:0x1234))
           (if (i32.ne (i32.const 0x7fc00000) (i32.reinterpret_f32
                 (f32.add (f32.load (i32.const 16)) (f32.load (i32.const 32)))))
             (then unreachable))"""
    )
    assert complete(lm, sampler_wasm=program).choices


def test_a_setting_that_wasmtime_lacks_is_noticed(tokenizer, monkeypatch):
    monkeypatch.setitem(sandbox._SETTINGS, "memory_may_mov", False)
    with pytest.raises(AttributeError):
        Sandbox(tokenizer, VOCAB_SIZE, Limits())


def test_recent_modules_are_compiled_once(tokenizer, monkeypatch):
    compiled, compile_module = [], wasmtime.Module
    monkeypatch.setattr(sandbox, "CACHED_MODULES", 2)
    monkeypatch.setattr(wasmtime, "Module", lambda e, b: compiled.append(b) or compile_module(e, b))
    a, b, c = (assemble("nop " * count) for count in range(3))
    box = Sandbox(tokenizer, VOCAB_SIZE, Limits())
    for binary in (a, b, a, c, a, b):
        box.load(binary, "", Budget(10**9).open())
    assert compiled == [a, b, c, b]


def test_requests_that_bring_one_new_module_at_once_compile_it_once(tokenizer, monkeypatch):
    compiled, compile_module, budget = [], wasmtime.Module, Budget(10**9)
    accounts = [budget.open() for _ in range(16)]
    arrived = threading.Semaphore(0)

    def compile_when_all_are_here(engine, binary):
        compiled.append(binary)
        for _ in accounts:
            arrived.acquire(timeout=5)
        return compile_module(engine, binary)

    def load_module(account):
        arrived.release()
        return box.load(assemble(), "", account)

    monkeypatch.setattr(wasmtime, "Module", compile_when_all_are_here)
    box = Sandbox(tokenizer, VOCAB_SIZE, Limits())
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(load_module, accounts))
    assert len(compiled) == 1


def test_a_request_has_only_so_many_instances_at_a_time(lm, monkeypatch):
    monkeypatch.setattr(guest, "MAX_INSTANCES", 2)
    live, counts = set(), []

    def note(step):
        (live.discard if step.rows[0].ended else live.add)(threading.get_ident())
        counts.append(len(live))

    body = {"prompt": [f"{PROMPT} {number}" for number in range(20)]}
    with watch_steps(note):
        reply = complete(lm, **body, sampler_wasm=sampler())
    assert unscored(reply) == unscored(complete(lm, **body))
    assert max(counts) == 2
    assert "null" in failure(lm, **body, sampler_wasm=sampler(alloc="(i32.const 0)"))


def test_rows_that_are_not_choices_count_against_the_entries(tiny_model):
    body = {"use_beam_search": True, "logprobs": 100}
    with load(tiny_model, max_entries=2000) as lm:
        assert complete(lm, **body, beam_width=1).choices
        with pytest.raises(logitd.RequestError, match="--max-entries"):
            complete(lm, **body, beam_width=8)


def test_entries_are_counted_as_a_program_makes_them(tiny_model):
    body = {"prompt": PROMPT, "sampler_wasm": sampler(), "ignore_eos": True, "seed": 1}
    with load(tiny_model, max_entries=48) as lm:
        assert lm.complete(**body, n=3).usage.completion_tokens == 48
        with pytest.raises(logitd.RequestError, match="--max-entries"):
            lm.complete(**body, n=4)


def test_n_is_limited_to_the_rows(lm):
    with pytest.raises(logitd.RequestError, match="--max-sampler-rows"):
        complete(lm, sampler_wasm=sampler(), n=65)


def test_slow_programs_hold_up_no_other_and_stop_when_cancelled(tiny_model):
    plain = {"prompt": PROMPT, "seed": 1, "max_tokens": 20, "ignore_eos": True}
    slow = plain | {"sampler_wasm": sampler(spin(40_000_000)), "max_tokens": 400}
    with service(tiny_model, max_sampler_fuel=10**9) as served:
        calls = [served.submit(Route.COMPLETIONS, slow) for _ in range(20)]
        for body in (plain, plain | {"sampler_wasm": sampler()}):
            assert served.submit(Route.COMPLETIONS, body).result()["choices"]
        assert not any(call.finished for call in calls)
        while sys.platform == "linux" and not any(map(is_demoted, program_threads())):
            served.submit(Route.COMPLETIONS, plain).result()

        assert served.budget.memory.used > 20 * 2**20
        for call in calls:
            call.cancel()
        while program_threads() or served.stats()["active"]:
            time.sleep(0.01)
        assert served.budget.memory.used == 0


def is_demoted(thread):
    try:
        return os.getpriority(os.PRIO_PROCESS, thread.native_id) == 19
    except ProcessLookupError:
        return False
