import json
import math
import re

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.playground.network import TWIN, Network
from tests.playground.support import (
    MARKUP,
    Panel,
    assert_no_markup_got_in,
    assert_shows,
    place_of,
    spelled,
)
from tests.support.samplers import assemble, encode
from tests.support.tiny import CORPUS, EOS

# Byte offsets of fields in a program's `Ctx`, a `Row` and a `Next`.
STEP, ROWS, NEXT, LOG_LEN, LOG, RESULT_LEN, RESULT = 52, 60, 68, 76, 80, 84, 88
LOGITS = 8
OP, BACK = 4, 8


@pytest.fixture
def steering(page, url):
    return Panel(page, url, "steering")


def writer(text, then=""):
    """A program that gives `text` as its log at each step, and as its result."""
    fields = {LOG_LEN: len(text), LOG: 16, RESULT_LEN: len(text), RESULT: 16}
    stores = [
        f"(i32.store offset={at} (local.get $ctx) (i32.const {n}))" for at, n in fields.items()
    ]
    data = f"(data (i32.const 16) {json.dumps(text)})"
    return assemble(" ".join([*stores, then]), declarations=data)


def generated(panel):
    return panel.text.removeprefix(panel.field("prompt").input_value())


def test_a_schema_is_obeyed(steering):
    schema = {
        "type": "object",
        "properties": {"calm": {"type": "boolean"}},
        "required": ["calm"],
        "additionalProperties": False,
    }
    steering.run(json_schema=json.dumps(schema), max_tokens=200)
    jsonschema.validate(json.loads(generated(steering)), schema)


@pytest.mark.parametrize("kind", ["regex", "grammar"])
def test_the_other_examples_run(steering, kind):
    steering.run(kind=kind, max_tokens=400)
    language = {
        "regex": steering.field("regex").input_value(),
        "grammar": r"(- Paris (is|has|was)( [A-Za-z]{1,14}){1,24}\.\n){2}",
    }
    assert re.fullmatch(language[kind], generated(steering))


def test_tokens_are_marked_where_the_first_choice_was_forbidden(steering, api):
    request = {"prompt": "The sea", "regex": "[a-z ]{300}", "temperature": 1, "seed": 5}
    steering.run(kind="regex", max_tokens=24, **request)
    reply = api("/v1/completions", max_tokens=24, logprobs=1, **request)["choices"][0]
    firsts = [max(top, key=top.get) for top in reply["logprobs"]["top_logprobs"]]
    forbidden = [i for i, name in enumerate(firsts) if not re.fullmatch("[a-z ]+", name)]
    assert 0 < len(forbidden) < 24
    assert steering.marked() == forbidden
    expect(steering.summary).to_contain_text(f"{len(forbidden)} overruled")

    steering.select(forbidden[0])
    expect(steering.why).to_contain_text("the pattern overruled it")
    assert steering.table()[spelled(firsts[forbidden[0]])][1] == "ruled out"


def test_a_program_shows_its_log_and_result_as_text(page, steering):
    steering.upload(writer(MARKUP), name="<script>alert(3)<.wasm")
    steering.run(max_tokens=4)
    expect(steering.root.get_by_label("Program’s log")).to_contain_text(MARKUP * 2)
    expect(steering.root.get_by_label("Program’s result")).to_have_text(MARKUP)
    expect(steering.summary).to_contain_text("4 tokens · 0 overruled")
    assert_no_markup_got_in(page)


def test_a_trap_shows_the_log_so_far_as_text(page, steering):
    steering.upload(writer(MARKUP, then="unreachable"))
    steering.run()
    expect(steering.error).to_contain_text("400 sampler_error")
    expect(steering.error).to_contain_text(MARKUP)
    assert_no_markup_got_in(page)


def test_a_token_that_a_program_favours_is_marked_and_stays_text(page, steering, api):
    [token] = api("/tokenize", prompt=MARKUP)["tokens"]
    logits = f"(i32.load offset={LOGITS} (i32.load offset={ROWS} (local.get $ctx)))"
    favour = f"(if {logits} (then (f32.store offset={4 * token} {logits} (f32.const 20))))"
    steering.upload(assemble(favour))
    steering.run(max_tokens=3)
    assert steering.tokens.all_text_contents() == [MARKUP] * 3
    assert steering.marked() == [0, 1, 2]
    expect(steering.why).to_contain_text("the program overruled it")
    assert_no_markup_got_in(page)


@pytest.mark.parametrize(
    ("values", "field", "message"),
    [
        ({"json_schema": '{"type": '}, "json_schema", "not a schema"),
        ({"kind": "regex", "regex": "(a"}, "regex", "400"),
        ({"kind": "sampler_wasm"}, "sampler_wasm", "Choose a .wasm file"),
    ],
)
def test_a_bad_input_is_pointed_out(steering, values, field, message):
    steering.run(**values)
    expect(steering.error).to_contain_text(message)
    expect(steering.field(field)).to_have_attribute("aria-invalid", "true")
    expect(steering.root.locator(".passage")).to_be_hidden()


def test_a_schema_is_sent_as_it_was_typed(steering):
    properties = {"name": {"const": "x"}, "2024": {"const": 1}, "2023": {"const": 2}}
    schema = json.dumps(
        {"properties": properties, "required": [*properties], "additionalProperties": False}
        | {"type": "object"}
    )
    steering.run(json_schema=schema, max_tokens=200)
    assert list(json.loads(generated(steering))) == ["name", "2024", "2023"]
    assert steering.sent()["json_schema"] == schema


def test_a_token_that_fits_is_not_said_to_be_ruled_out(steering, api):
    words = sorted(set(re.findall(" [a-z]{3,}", CORPUS)))
    replies = api("/v1/completions", prompt=words, max_tokens=1, temperature=0)["choices"]
    prompt, first, text = next(
        (prompt, reply["text"], word)
        for prompt, reply in zip(words, replies, strict=True)
        for word in words
        if word.startswith(reply["text"])
        and word != reply["text"]
        and len(api("/tokenize", prompt=word)["tokens"]) == 1
    )
    for temperature in 0.5, 0:
        steering.run(kind="regex", prompt=prompt, regex=text, temperature=temperature)
        expect(steering.summary).to_contain_text("1 token · 0 overruled · 1 respelled")
        expect(steering.why).to_contain_text("which fits the pattern too")
        table = steering.table()
        assert table[spelled(first)][1] == "other split"
        others = [name for name in list(table)[:8] if not spelled(text).startswith(name)]
        assert {table[name][1] for name in others[:3]} == {"ruled out"}


def test_a_token_that_a_program_backs_out_of_is_accounted_for(steering, api):
    entry = f"(i32.load offset={NEXT} (local.get $ctx))"
    module = assemble(f"""
        (if (i32.eq (i32.load offset={STEP} (local.get $ctx)) (i32.const 3)) (then
          (i32.store offset={OP} {entry} (i32.const 1))
          (i32.store offset={BACK} {entry} (i32.const 1))))""")
    request = {"prompt": "The sea", "temperature": 1, "seed": 5, "max_tokens": 6}
    plain, steered = (
        api("/v1/completions", logprobs=0, **request, **more)["choices"][0]["logprobs"]["tokens"]
        for more in ({}, {"sampler_wasm": encode(module)})
    )
    assert (plain[:2] == steered[:2], plain[2] == steered[2]) == (True, False)
    steering.upload(module)
    steering.run(**request)
    expect(steering.summary).to_contain_text("6 tokens · at least 1 overruled")
    assert steering.marked() == [place_of(steered, 2)[0]]
    expect(steering.why).to_contain_text(f"this seed draws {spelled(plain[2])} here")


def test_a_program_that_bans_a_runner_up_is_said_to_have_edited(steering, api):
    request = {"prompt": "The sea", "max_tokens": 1}
    beam = api("/v1/completions", use_beam_search=True, n=8, return_token_ids=True, **request)
    [banned] = beam["choices"][-1]["token_ids"]
    logits = f"(i32.load offset={LOGITS} (i32.load offset={ROWS} (local.get $ctx)))"
    ban = f"(if {logits} (then (f32.store offset={4 * banned} {logits} (f32.const -inf))))"
    steering.upload(assemble(ban))
    steering.run(temperature=0.05, **request)
    expect(steering.summary).to_contain_text("0 overruled · 1 edited")
    expect(steering.why).to_contain_text("changed the odds of others")


def test_stop_just_after_the_text_ends_loses_nothing(page, steering):
    def state():
        return steering.marked(), steering.summary.text_content(), steering.table()

    steering.run(kind="regex")
    expected = state()
    assert expected[0]
    network = Network(page)
    network.hold(TWIN)
    steering.start()
    network.wait_until_held()
    expect(steering.summary).not_to_contain_text("overruled")
    steering.button("Stop").click()
    network.allow()
    steering.wait()
    assert state() == expected

    network.refuse(TWIN, 429, message="Busy.")
    steering.run()
    expect(steering.summary).to_contain_text("overruled tokens unknown")


@pytest.mark.parametrize("chat", [False, True])
def test_the_end_token_is_a_marker_that_can_be_inspected(steering, api, chat):
    route, given = "/v1/completions", {"prompt": "The sea"}
    if chat:
        route, given = (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "The sea"}]},
        )
    settings = {"regex": "a[5-8]*", "temperature": 1, "seed": 2, "max_tokens": 200}
    choice = api(route, return_token_ids=True, **given, **settings)["choices"][0]
    *ids, end = choice["prompt_token_ids"] + choice["token_ids"]
    assert end == EOS
    continuations = [[EOS], *"5678"]
    ending = api("/v1/loglikelihood", prompt=ids, continuations=continuations)["choices"][0]

    steering.run(kind="regex", prompt="The sea", chat=chat, **settings)
    assert generated(steering) == (choice["message"]["content"] if chat else choice["text"])
    expect(steering.summary).to_contain_text(f"{len(choice['token_ids'])} tokens")
    steering.root.get_by_role("option", name="end token").click()
    expect(steering.why).to_contain_text("<|im_end|>, the end token, was")
    raw, processed = steering.table()["<|im_end|>"]
    assert_shows(raw, ending["logprob"])
    assert_shows(processed, math.log(ending["probability"]))
