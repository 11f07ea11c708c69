import json
import logging
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from logitd._interface.service import Route
from tests.serving.helpers import HELLO, SCORE, ask, load, refusal
from tests.support.reference import reference_logprobs
from tests.support.tiny import EOS, VOCAB_SIZE, write_llama

BODY = {"prompt": "The sea is", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}


def sequences(reply):
    return [tuple(choice.token_ids) for choice in reply.choices]


def test_choices_are_independent_repeatable_and_not_shared_between_seeds(lm):
    one, again, two = (sequences(lm.complete(**BODY, n=8, seed=seed)) for seed in (1, 1, 2))
    assert one == again
    assert len({*one, *two}) == 16
    assert sequences(lm.complete(**BODY, n=3, seed=1)) == one[:3]


def test_unseeded_requests_differ_and_name_their_seed(lm):
    replies = [lm.complete(**BODY) for _ in range(3)]
    assert len({sequences(reply)[0] for reply in replies}) == 3
    assert lm.complete(**BODY, seed=replies[0].seed).choices == replies[0].choices
    assert lm.complete(**BODY, temperature=0).seed is None


def test_a_seeded_request_is_the_same_alone_in_a_crowd_streamed_replayed_and_evicted(
    service, tiny_model, tmp_path
):
    body = BODY | {"n": 3, "seed": 7, "logprobs": 3, "top_p": 0.9, "frequency_penalty": 0.5}
    alone = ask(service, Route.COMPLETIONS, **body)["choices"]

    crowd = [BODY | {"prompt": "The sea is" + " calm" * i, "max_tokens": 40} for i in range(32)]
    calls = [service.submit(Route.COMPLETIONS, b) for b in [*crowd[:16], body, *crowd[16:]]]
    assert [call.result() for call in calls][16]["choices"] == alone
    assert ask(service, Route.COMPLETIONS, **body, stream=True)["choices"] == alone

    (tmp_path / "in.jsonl").write_text(json.dumps({"completion": body}))
    flags = ["--model", tiny_model, "--threads", "2", "--cache-memory", "16MB"]
    command = [sys.executable, "-m", "logitd", "replay", tmp_path / "in.jsonl", *flags]
    assert json.loads(subprocess.check_output(command))["choices"] == alone

    with load(tiny_model, cache_memory="100kB") as small:
        small.complete(**body)
        for filler in (5, 6):
            small.complete(prompt=[filler] * small.max_context, **SCORE)
        evicted = small.complete(**body)
    assert evicted.usage.prompt_tokens_details.cached_tokens == 0
    assert evicted.model_dump()["choices"] == alone

    for choice in alone:
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        with load(tiny_model) as cold:
            scores = cold.complete(prompt=ids, **SCORE | {"logprobs": 3}).choices[0].logprobs
        assert scores.token_logprobs[-12:] == choice["logprobs"]["token_logprobs"]
        assert scores.top_logprobs[-12:] == choice["logprobs"]["top_logprobs"]


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_sharp_distributions_give_strict_json(service, mode):
    sharp = {"temperature": 0.01, "top_p": 0.3, "logprobs": 5, "logprobs_mode": mode}
    reply = ask(service, Route.COMPLETIONS, **BODY, **sharp, seed=0)
    json.dumps(reply, allow_nan=False)
    logprobs = reply["choices"][0]["logprobs"]
    assert (max(logprobs["token_logprobs"]) > -1e-3) == (mode == "processed")


def test_a_chat_entry_is_the_drawn_token_with_its_rank(lm, tiny_model):
    body = {"temperature": 2, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    choice = lm.chat(messages=HELLO, logprobs=True, top_logprobs=2, seed=1, **body).choices[0]
    rows = reference_logprobs(tiny_model, choice.prompt_token_ids + choice.token_ids)[-21:-1]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-4)
        assert entry.rank == 1 + (row > row[token]).sum()
        best = np.sort(row)[:-3:-1].tolist()
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-4)
    assert max(entry.rank for entry in choice.logprobs.content) > 2
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert data.decode(errors="replace") == choice.message.content


def test_what_the_evaluation_harness_sends_is_accepted(lm):
    reply = lm.complete(**BODY, stop=[], seed=None, max_new_tokens=3, num_beams=1)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_bias_on_an_unknown_id_fails_that_request_only(service):
    running = service.submit(Route.COMPLETIONS, BODY)
    error = refusal(ask, service, Route.COMPLETIONS, **BODY, logit_bias={"9999999": 1})
    assert (error.status, error.param) == (400, "logit_bias")
    assert running.result()["usage"]["completion_tokens"] == 12


def test_ids_that_the_tokenizer_lacks_are_never_drawn(tmp_path):
    with load(write_llama(tmp_path, vocab_size=2 * VOCAB_SIZE)) as lm:
        reply = lm.complete(**BODY, temperature=2, n=50, seed=0)
    assert VOCAB_SIZE - 20 < max(map(max, sequences(reply))) < VOCAB_SIZE


def test_aggregate_counts_the_choices_of_the_plain_reply(lm):
    body = BODY | {"prompt": ["The sea", "A book"], "max_tokens": 2, "top_k": 3, "n": 200}
    plain, counted = (lm.complete(**body, seed=5, aggregate=on) for on in (False, True))
    wanted = Counter((c.index // 200, tuple(c.token_ids), c.text) for c in plain.choices)
    found = {(c.prompt_index, tuple(c.token_ids), c.text): c.count for c in counted.choices}
    assert found == wanted
    assert [c.count for c in counted.choices] == sorted(wanted.values(), reverse=True)
    assert counted.usage.completion_tokens == plain.usage.completion_tokens == 800


def test_the_final_end_of_sequence_has_no_chat_entry(lm):
    reply = lm.chat(messages=HELLO, logprobs=True, logit_bias={EOS: 100})
    choice = reply.choices[0]
    assert (choice.message.content, choice.logprobs.content) == ("", [])
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def prompt_of(service, messages, **fields):
    reply = ask(
        service, Route.CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields
    )
    return ask(service, Route.DETOKENIZE, tokens=reply["choices"][0]["prompt_token_ids"])["prompt"]


def test_the_openai_clients_own_message_is_valid_history(service):
    function = {"name": "tide", "arguments": '{"at": 6}', "parsed_arguments": {"at": 6}}
    call = {"id": "call_1", "type": "function", "index": 0, "function": function}
    nulls = dict.fromkeys(["content", "refusal", "audio", "function_call", "parsed"])
    message = {"role": "assistant", "annotations": [], "tool_calls": [call], **nulls}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "high water"}
    prompt = prompt_of(service, [*HELLO, message, result])
    assert '{"name": "tide", "arguments": {"at": 6}}' in prompt
    assert "high water" in prompt


def test_a_final_assistant_message_is_continued(service):
    messages = [*HELLO, {"role": "assistant", "content": "The sea is"}]
    assert prompt_of(service, messages).endswith("assistant\nThe sea is")
    closed = prompt_of(service, messages, continue_final_message=False)
    assert closed.endswith("The sea is<|im_end|>\n<|im_start|>assistant\n")


def test_a_later_turn_reuses_the_earlier_ones(tiny_model):
    with load(tiny_model) as lm:
        first = lm.chat(messages=HELLO, max_tokens=5, seed=0)
        second = lm.chat(messages=[*HELLO, first.choices[0].message, *HELLO], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_a_repeated_seeded_request_is_warned_about_once(tiny_model, caplog):
    with load(tiny_model) as lm, caplog.at_level(logging.WARNING, "logitd"):
        for harmless in ({"seed": 1, "temperature": 0}, {}, {"seed": 1, "max_tokens": 0}) * 2:
            lm.complete(**BODY | harmless)
        lm.complete(**BODY, seed=1)
        lm.complete(**BODY, seed=2)
        assert "same seed" not in caplog.text
        lm.complete(**BODY, seed=1)
        lm.complete(**BODY, seed=2)
    assert caplog.text.count("same seed") == 1


def test_a_repeated_prompt_gets_samples_of_its_own(lm, caplog):
    def texts(prompt, **body):
        reply = lm.complete(prompt=prompt, max_tokens=8, seed=77, ignore_eos=True, **body)
        return [choice.text for choice in reply.choices]

    repeated = texts(["Once upon a time"] * 16)
    assert len(set(repeated)) == 16
    assert "repeated" not in caplog.text
    assert repeated[0] == texts("Once upon a time")[0]
    assert texts(["Once upon a time", "A", "Once upon a time"])[::2] == repeated[:2]
