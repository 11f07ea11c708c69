"""A history as OpenAI's clients send it, against the template given what it expects."""

import json
import re

import pytest

from logitd._protocol.errors import RequestError
from tests.forms.models import FAMILIES, Speaker, assistant, parsed, tool
from tests.grammar.walks import accepts
from tests.text.templates import QUESTION

TOOLS = [tool("f", {"a": {"type": "string"}}), tool("g", {})]
CALLS = [("f", {"a": "é"}), ("g", {})]


def result(call_id, text, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **fields}


def as_sent(calls, **fields):
    listed = [
        {"id": f"call_{name}_of_a_client", "function": {"name": name, "arguments": text}}
        for name, given in calls
        for text in [given if isinstance(given, str) else json.dumps(given)]
    ]
    results = [result(call["id"], f"From {call['function']['name']}.") for call in listed]
    return [QUESTION, {"role": "assistant", "tool_calls": listed, **fields}, *results]


@pytest.mark.parametrize("name", FAMILIES.values(), ids=FAMILIES)
def test_calls_results_and_reasoning_are_rendered_as_the_template_expects(speakers, name):
    speaker = speakers(name)
    prompt = speaker.ask(TOOLS, as_sent(CALLS[:1], reasoning_content="Hm.")).prompt
    history = [
        QUESTION,
        assistant(CALLS[0], thought="Hm."),
        result("call00000", "From f.", name="f"),
    ]
    prompt = re.sub('"id": "[0-9a-f]{9}"', '"id": "call00000"', prompt)
    assert prompt == speaker.renders(history, TOOLS, prompt=True)


@pytest.mark.parametrize("name", [*FAMILIES.values(), "lfm2"])
def test_nothing_of_an_awkward_history_is_lost(speakers, name):
    bare = [{"type": "function", "function": {"name": name}} for name in "fg"]
    history = as_sent([("f", '{"a": "cut sh'), ("g", {"k": "second"})], reasoning_content="Hm.")
    history[1]["content"] = "Wait."
    prompt = speakers(name).ask(bare, history).prompt
    assert all(text in prompt for text in ("cut sh", "second", "From f.", "From g."))
    assert "Wait." in prompt or name == "llama3_1"  # It writes no content beside a call.


def test_parallel_calls_are_put_in_turn_where_a_turn_holds_one(speakers):
    speaker, history = speakers("gptoss"), as_sent(CALLS)
    history[2:] = history[:1:-1]
    turns = [[assistant(call), result("call00000", f"From {call[0]}.")] for call in CALLS]
    expected = speaker.renders([QUESTION, *turns[0], *turns[1]], TOOLS, prompt=True)
    assert speaker.ask(TOOLS, history).prompt == expected


def test_calls_are_written_for_a_template_that_writes_none(speakers):
    calls = [("f", {"a": 'it\'s "é"\n', "b": [None, {"c": True}], "d": -1.5}), ("g", {})]
    asked = speakers("lfm2").ask(TOOLS, as_sent(calls))
    turn = asked.prompt.split("<|im_start|>assistant\n")[1].partition("<|im_end|>")[0]
    assert turn == (
        '<|tool_call_start|>[f(a="it\'s \\"é\\"\\n", b=[None, {"c": True}], d=-1.5), g()]'
        "<|tool_call_end|>"
    )
    assert parsed(asked.form, turn) == ("", "", calls)
    assert "<|tool_response_start|>From f." in asked.prompt


@pytest.mark.parametrize(
    ("name", "warnings"), [("deepseekv3", ["tool_form_not_recognised"]), ("smollm2", [])]
)
def test_the_fallback_warns_only_in_place_of_a_templates_own_form(speakers, name, warnings):
    speaker = speakers(name)
    assert speaker.ask(TOOLS).warnings == speaker.ask(None, as_sent(CALLS)).warnings == warnings
    assert not speaker.ask().warnings


def test_a_schema_on_which_a_template_fails_is_shown_in_our_form(speakers):
    speaker = speakers("gptoss")
    tools = [tool("f", {"a": {"type": "integer", "enum": [1, 2], "default": 1}})]
    with pytest.raises(TypeError):
        speaker.renders([QUESTION], tools)
    asked = speaker.ask(tools, tool_choice="required")
    assert asked.warnings == ["tool_form_not_recognised"]
    text = '<|channel|>final<|message|><tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert accepts(asked.constraint, speaker.tokenizer, text)
    assert (
        parsed(asked.form, text) == parsed(speaker.ask(tools).form, text) == ("", "", [("f", {})])
    )
    with pytest.raises(RequestError, match="no previous assistant message"):
        speaker.ask(TOOLS, [QUESTION, result("a", "From nowhere.")])


@pytest.mark.slow
def test_reasoning_goes_into_the_content_where_a_template_looks_for_it_there(
    llama_cpp, vocabularies
):
    path = llama_cpp / "models" / "templates" / "mistralai-Ministral-3-14B-Reasoning-2512.jinja"
    speaker = Speaker(path.read_text("utf-8"), *vocabularies["special"])
    prompt = speaker.ask(TOOLS, as_sent(CALLS, reasoning_content="Hm.")).prompt
    assert "[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]" in prompt
