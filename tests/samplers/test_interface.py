"""What a program sees, and what its entries do."""

import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from wasmtime import wat2wasm

from logitd._interface.service import Route
from logitd._samplers.wasm.sandbox import watch_steps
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
    load,
    scores_of,
    scripted,
    service,
    set_logit,
    store,
    unscored,
)
from tests.support.samplers import encode, sampler
from tests.support.tiny import EOS, VOCAB_SIZE, write_llama


def watched(lm, **body):
    steps = []
    with watch_steps(steps.append):
        return complete(lm, **body), steps


def test_a_version_1_program_sees_the_documented_bytes(lm, tokenizer):
    module = wat2wasm(Path(__file__).with_name("version_1.wat").read_text())
    reply = complete(lm, sampler_wasm=encode(module), sampler_args="né", max_tokens=3)

    (the,) = tokenizer.encode_fragment(" the").tolist()
    assert ids(reply) == [[65, the, 70]]
    assert (reply.choices[0].score, reply.sampler_result) == (1.5, "3")
    prompt = tokenizer.encode(PROMPT)
    histories = [[], [65, 66], [65, the], [65, the, 70]]
    for step, (line, tokens) in enumerate(
        zip(reply.sampler_logs.splitlines(), histories, strict=True)
    ):
        ctx, eos, shown_prompt, args, token_300, row, shown_tokens, logit, proposal, _ = map(
            bytes.fromhex, line.split(" ")
        )
        ctx = struct.unpack("<19I", ctx)
        assert ctx[0] >= 92
        assert [ctx[i] for i in (1, 5, 6)] == [VOCAB_SIZE, 64, 3]
        assert [ctx[i] for i in (13, 14, 16, 18)] == [step, 1, 1, 2 if step else 0]
        assert [ctx[i] % 16 for i in (3, 8, 10, 11, 12, 15, 17)] == [0] * 7
        assert (eos, shown_prompt) == (struct.pack("<I", EOS), prompt.tobytes())
        assert (args, token_300) == ("né".encode(), tokenizer.token_bytes[300])
        assert np.frombuffer(shown_tokens, "<u4").tolist() == tokens

        live, own = step < 3, (1.5, 0xFEEDFACE) if step else (0, 0)
        _, _, logits, ended, logprob, *shown_own = struct.unpack("<4I2fI", row)
        *logprobs, of_65 = scores_of(lm, tokenizer, [*tokens, 65])[0]
        assert (bool(logits), ended, tuple(shown_own)) == (live, 0 if live else 3, own)
        assert logprob == pytest.approx(sum(logprobs), abs=1e-5)
        assert logit == (struct.pack("<f", of_65) if live else b"")
        assert struct.unpack("<5IfI", proposal) == (0, 0 if live else 3, 0, 0, 0, *own)


def test_the_programs_seed_follows_the_request_and_the_prompt(lm):
    shows_seed = sampler(
        store(84, 4)
        + store(88, 16)
        + """(i32.store (i32.const 16)
               (i32.and (i32.load offset=16 (local.get $ctx)) (i32.const 0x7f7f7f7f)))"""
    )
    bodies = [{}, {"n": 3}, {"seed": 6}, {"prompt": "Yes"}]
    seeds = [complete(lm, sampler_wasm=shows_seed, **body).sampler_result for body in bodies]
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 3


ODD_EVEN = {
    "states": {"odd": list(range(3, 420, 2))},
    "weights": {"start": {"odd": None}, "odd": {"odd": None, "other": 0.5}},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        {},
        {"temperature": 0, "logprobs": 0},
        {"n": 7, "logprobs": 3, "top_p": 0.8, "temperature": 1.3, "logit_bias": {"2": 4}},
        {"n": 3, "logprobs": 5, "logprobs_mode": "processed", "top_k": 4, "echo": True},
        {"n": 4, "presence_penalty": 1.5, "frequency_penalty": -2, "repetition_penalty": 1.3},
        {"n": 6, "stop": ["e", " t"], "logprobs": 1},
        {"n": 3, "ignore_eos": True, "logit_bias": {"2": 6}},
        {"n": 5, "regex": "(yes|no), the [a-c]{1,3}", "logprobs": 2},
        {"n": 2, "regex": "", "logprobs": 2},
        {"n": 3, "transitions": ODD_EVEN, "logprobs": 2, "logprobs_mode": "processed"},
        {"n": 2, "prompt": ["Yes", PROMPT, "Yes"]},
    ],
    ids=lambda body: "+".join(body),
)
def test_a_program_that_does_nothing_changes_nothing(lm, body, stream):
    body = {"max_tokens": 12, "stream": stream} | body
    plain, idle = complete(lm, **body), complete(lm, **body, sampler_wasm=sampler())
    assert unscored(idle) == unscored(plain)
    assert idle.usage.completion_tokens == plain.usage.completion_tokens


def test_chat_reports_the_rank_of_forced_tokens(lm, tokenizer):
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "max_tokens": 2}
    program = scripted({0: [entry(0, TEXT, b"x sea")]})
    reply = lm.chat(**body, top_logprobs=VOCAB_SIZE, sampler_wasm=program)
    assert reply.choices[0].message.content == "x sea"
    for item in reply.choices[0].logprobs.content:
        assert item.top_logprobs[item.rank - 1].token == item.token


def test_forced_tokens_have_the_logprobs_that_scoring_gives(lm, tokenizer):
    long, short = [10 + i * 7 % 400 for i in range(150)], [40, 41, 42]
    program = scripted({0: [entry(0, TOKENS, long), entry(0, TOKENS, short)]})
    reply = complete(lm, sampler_wasm=program, n=2, max_tokens=152, logprobs=2, ignore_eos=True)
    for choice, forced in zip(reply.choices, (long, short), strict=True):
        assert choice.token_ids[: len(forced)] == forced
        logprobs = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert logprobs == scores_of(lm, tokenizer, choice.token_ids, k=2)


def test_forced_tokens_were_certain_in_processed_logprobs(lm):
    program = scripted({0: [entry(0, TOKENS, [40, 41])]})
    reply = complete(lm, sampler_wasm=program, logprobs=2, logprobs_mode="processed")
    logprobs = reply.choices[0].logprobs.token_logprobs
    assert logprobs[:2] == [0, 0]
    assert logprobs[2] < 0


@pytest.mark.parametrize(
    ("body", "text", "ended", "reason"),
    [
        ({}, "a sea", 1, "stop"),
        ({"stop": "ea"}, "a s", 2, "stop"),
        ({"regex": "a sea"}, "a sea", 2, "stop"),
        ({"max_tokens": 1}, "a", 3, "length"),
    ],
)
def test_forced_text_stops_where_the_row_ends(lm, body, text, ended, reason):
    program = scripted({0: [entry(0, TEXT, b"a sea<|im_end|> and more")]})
    reply, steps = watched(lm, sampler_wasm=program, **body)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, reason)
    assert [(row.ended, row.logits) for row in steps[1].rows] == [(ended, None)]


def test_the_content_filter_ends_a_row(tiny_model, tmp_path):
    (tmp_path / "filter").write_text("SEA\n")
    with load(tiny_model, content_filter=tmp_path / "filter") as lm:
        reply, steps = watched(lm, sampler_wasm=scripted({0: [entry(0, TEXT, b"a sea, a")]}))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a ", "content_filter")
    assert steps[1].rows[0].ended == 4


@pytest.mark.parametrize(
    "body",
    [
        {"stop": "99"},
        {"regex": "[0-9]{3}[a-z]{9}|99"},
        {"frequency_penalty": -2, "repetition_penalty": 0.5, "transitions": ODD_EVEN},
    ],
    ids=lambda body: "+".join(body),
)
def test_backing_out_leaves_no_trace(lm, tokenizer, body):
    nine = tokenizer.token_id("9")
    detour = [40, 41, 40, EOS] if "transitions" in body else [nine, nine]
    program = scripted({0: [entry(0, TOKENS, detour)], 1: [entry(0, TOKENS, back=len(detour))]})
    body = body | {"temperature": 0, "logprobs": 1}
    assert unscored(complete(lm, **body, sampler_wasm=program)) == unscored(complete(lm, **body))


def test_appended_tokens_advance_the_draws_and_back_does_not_rewind_them(lm):
    (plain,) = ids(complete(lm))
    forced = scripted({0: [entry(0, TOKENS, plain[:3])]})
    assert ids(complete(lm, sampler_wasm=forced)) == [plain]
    retried = scripted({3: [entry(0, TOKENS, back=3)]})
    assert ids(complete(lm, sampler_wasm=retried))[0][:3] != plain[:3]


def test_a_fork_inherits_one_stream_and_gets_new_ones(lm):
    plain = ids(complete(lm, n=4))
    program = scripted(
        {2: [entry(1, SAMPLE), entry(1, SAMPLE), entry(1, SAMPLE), entry(0, SAMPLE)]}
    )
    forked = ids(complete(lm, n=4, sampler_wasm=program))
    assert forked[:2] == plain[:2]
    assert [tokens[:2] for tokens in forked[2:]] == [plain[1][:2]] * 2
    assert len({tuple(tokens) for tokens in forked}) == 4


def test_the_best_n_emitted_rows_are_the_choices(lm):
    scores = {40: 1.0, 41: 3.0, 42: float("-inf"), 43: 3.0}
    program = scripted({0: [entry(0, TOKENS, [t], score=s) for t, s in scores.items()]})
    best = complete(lm, sampler_wasm=program, n=3, max_tokens=1)
    assert [(c.index, c.token_ids, c.score) for c in best.choices] == [
        (0, [41], 3),
        (1, [43], 3),
        (2, [40], 1),
    ]
    fewer = complete(lm, sampler_wasm=program, n=9, max_tokens=1)
    assert [choice.score for choice in fewer.choices] == [3, 3, 1, np.finfo(np.float32).min]


@pytest.mark.parametrize(
    ("body", "reason"), [({}, "stop"), ({"regex": "a+"}, "stop"), ({"regex": "aaa+"}, "length")]
)
def test_a_live_row_can_be_handed_in(lm, tokenizer, body, reason):
    a = tokenizer.token_id("a")
    program = scripted({0: [entry(0, TOKENS, [a, a, a])], 1: [entry(0, EMIT, back=1)]})
    (choice,) = complete(lm, sampler_wasm=program, **body).choices
    assert (choice.text, choice.finish_reason) == ("aa", reason)


def test_a_program_cannot_unmask(lm, tokenizer):
    program = sampler(set_logit(tokenizer.token_id("x"), 1000))
    assert complete(lm, sampler_wasm=program).choices[0].text == "x" * 8
    assert "x" not in complete(lm, sampler_wasm=program, regex="[a-w]+").choices[0].text


def test_edits_belong_to_one_row(lm):
    reply = complete(lm, n=2, sampler_wasm=sampler(set_logit(50, 1000)), ignore_eos=True)
    assert ids(reply) == [[50] * 8, ids(complete(lm, n=2, ignore_eos=True))[1]]


def test_ids_that_the_tokenizer_lacks_are_masked_and_cannot_be_forced(tmp_path):
    with load(write_llama(tmp_path, vocab_size=VOCAB_SIZE + 12)) as lm:
        reply = complete(lm, sampler_wasm=sampler(set_logit(VOCAB_SIZE + 3, 1000)))
        assert max(ids(reply)[0]) < VOCAB_SIZE
        forced = scripted({0: [entry(0, TOKENS, [VOCAB_SIZE + 3])]})
        assert "not in the vocabulary" in failure(lm, sampler_wasm=forced)


def test_a_stream_sends_what_rows_share_less_hold(tiny_model, tokenizer):
    a, b, c, d, e, x = map(tokenizer.token_id, "abcdex")
    plans = {step: [entry(0, TOKENS, [token])] for step, token in enumerate([a, b, c, d])}
    plans[4] = [entry(0, TOKENS, [e]), entry(0, TOKENS, [x, x], back=1, score=1)]
    plans[5] = [entry(0, EMIT), entry(1, EMIT, score=1)]
    body = {"prompt": PROMPT, "n": 2, "stream": True}
    with service(tiny_model) as served:
        call = served.submit(
            Route.COMPLETIONS, body | {"sampler_wasm": scripted(plans, always=store(72, 1))}
        )
        woken = threading.Event()
        call.watch(woken.set)
        while not call.finished:
            woken.wait()
            woken.clear()
        chunks = call.chunks()
    pieces = [(piece["index"], piece["text"]) for chunk in chunks for piece in chunk["choices"]]
    assert pieces == [(0, "a"), (0, "b"), (0, "c"), (0, "xx"), (1, "abcde")]


def test_backing_into_sent_text_is_an_error(lm):
    plans = {4: [entry(0, TOKENS, back=2)]}
    expected = unscored(complete(lm, sampler_wasm=scripted(plans)))
    held = scripted(plans, always=store(72, 2))
    assert unscored(complete(lm, sampler_wasm=held, stream=True)) == expected
    message = failure(lm, sampler_wasm=scripted(plans, always=store(72, 1)), stream=True)
    assert "step 4" in message
    assert "hold" in message
