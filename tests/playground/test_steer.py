import json
import re

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.playground.support import MARKUP, Panel, assert_no_markup_got_in, spelled
from tests.support.samplers import assemble

# Byte offsets of fields in a program's `Ctx`, and in a `Row`.
ROWS, LOG_LEN, LOG, RESULT_LEN, RESULT = 60, 76, 80, 84, 88
LOGITS = 8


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
    return panel.text.removeprefix(panel.field("prompt").input_value()).removesuffix("<|im_end|>")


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
