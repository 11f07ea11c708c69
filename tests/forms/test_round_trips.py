"""What a model's own template writes is read back as it was given, and the grammar accepts it."""

import json
import re

import pytest

from logitd._text.chat.forms import Thinking
from logitd._text.chat.known_forms import FALLBACK_FORM, NOTATIONS
from tests.forms.models import FAMILIES, Speaker, assistant, parsed, read, tool
from tests.grammar.walks import accepted, accepts
from tests.text.templates import QUESTION

PLACE = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": {"type": "number"}},
        "name": {"type": "string"},
    },
    "required": ["at"],
}
PROPERTIES = {
    "code": {"type": "string"},
    "zip": {"type": "string"},
    "empty": {"type": "string"},
    "count": {"type": "integer"},
    "dry": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "unit": {"enum": ["°C", "it's", 3]},
    "place": {"$ref": "#/$defs/place"},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}},
}
TOOLS = [tool("plan", PROPERTIES, ["count"], **{"$defs": {"place": PLACE}}), tool("plan_b", {})]
ARGUMENTS = {
    "zip": "01234",
    "code": " if a < b:\n\tprint(\"<b>é🙂</b>\", '\\n', {x}) </function>\n",
    "empty": "",
    "count": -12,
    "dry": True,
    "note": None,
    "unit": "it's",
    "place": {"name": "1", "at": [1.5, -2]},
    "stops": [{"at": []}, {"at": [0], "name": 'a, "b": ]}'}],
}
LOOKALIKES = {
    "count": 0,
    "zip": "12",
    "code": '{"a": true}',
    "empty": "null",
    "note": "12",
    "unit": 3,
}

every_family = pytest.mark.parametrize("name", FAMILIES.values(), ids=FAMILIES)
every_spelling = pytest.mark.parametrize("markers", ["text", "added", "special"])


def some_calls(form):
    calls = [("plan", ARGUMENTS), ("plan_b", {}), ("plan", LOOKALIKES)]
    return [calls] if form.calls.betweens else [[call] for call in calls]


def check_every_split(speaker, form, text):
    whole, tokens = read(form, [text.encode()]), speaker.tokens(text)
    assert read(form, tokens) == whole
    assert read(form, [character.encode() for character in text]) == whole
    assert read(form, [bytes([byte]) for byte in text.encode()]) == whole


@every_family
@every_spelling
def test_a_rendered_call_parses_back_and_the_grammar_accepts_it(speakers, name, markers):
    speaker = speakers(name, markers)
    for choice in "auto", "required":
        asked = speaker.ask(TOOLS, tool_choice=choice)
        assert asked.form.calls is not FALLBACK_FORM
        assert not asked.warnings
        for calls in some_calls(asked.form):
            text = speaker.writes(assistant(*calls, thought="Hm."), TOOLS)
            assert parsed(asked.form, text) == ("Hm." * ("Hm." in text), "", calls)
            assert accepts(asked.constraint, speaker.tokenizer, text)
            check_every_split(speaker, asked.form, text)


@every_family
def test_a_call_split_or_cut_at_any_token(speakers, name):
    speaker = speakers(name)
    form = speaker.ask(TOOLS, tool_choice="auto" if name != "llama3_1" else "required").form
    tokens = speaker.tokens(speaker.writes(assistant(("plan", ARGUMENTS), thought="Hm."), TOOLS))
    whole = read(form, tokens)
    for cut in range(len(tokens)):
        start = b"".join(tokens[:cut])
        assert read(form, [start, b"".join(tokens[cut:])]) == whole
        _, content, calls = read(form, [start])
        assert not content.strip()
        assert all(whole[2][0][1].startswith(text.rstrip("\ufffd")) for _, text in calls)


@every_family
@every_spelling
def test_an_answer_is_read_and_a_format_holds_after_the_reasoning(speakers, name, markers):
    speaker = speakers(name, markers)
    form = {"type": "json_schema", "json_schema": {"schema": PLACE}}
    good, bad = '{"at": [1]}', '{"at": 1}'
    texts = [speaker.writes(assistant(content=each, thought="Hm."), TOOLS) for each in (good, bad)]
    call = speaker.writes(assistant(("plan", {"count": 1}), thought="Hm."), TOOLS)
    for tools, fields, expected in [
        (None, {}, None),
        (TOOLS, {}, [*texts, call]),
        (None, {"response_format": form}, texts[:1]),
        (TOOLS, {"response_format": form}, [texts[0], call]),
        (TOOLS, {"response_format": form, "tool_choice": "required"}, [call]),
    ]:
        asked = speaker.ask(tools, **fields)
        if expected:
            assert accepted(asked.constraint, speaker.tokenizer, [*texts, call]) == expected
        if not asked.form.must_call:
            assert parsed(asked.form, texts[0]) == ("Hm." * ("Hm." in texts[0]), good, [])
            check_every_split(speaker, asked.form, texts[0])
        if tools:
            assert parsed(asked.form, call)[1:] == ("", [("plan", {"count": 1})])


@every_family
def test_the_choice_of_tools_holds(speakers, name):
    speaker, plan, other = speakers(name), ("plan", {"count": 1}), ("plan_b", {})
    several = bool(speaker.ask(TOOLS).form.calls.betweens)
    replies = {"plan": [plan], "other": [other], "text": [], "wrong": [("plan", {"count": "x"})]}
    replies |= {"missing": [("plan", {"dry": True})], "unknown": [("tide", {})]}
    replies |= {"both": [plan, other], "twice": [other, other]} if several else {}
    texts = {
        key: speaker.writes(assistant(*calls, content="No." * (not calls), thought="Hm."), TOOLS)
        for key, calls in replies.items()
    }
    named = {"type": "function", "function": {"name": "plan_b"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for fields, expected in [
        ({}, "plan other text both twice"),
        ({"parallel_tool_calls": False}, "plan other text"),
        ({"tool_choice": "required"}, "plan other both twice"),
        ({"tool_choice": named}, "other"),
        ({"tool_choice": allowed}, "other text twice"),
    ]:
        constraint = speaker.ask(TOOLS, **fields).constraint
        found = {key for key, text in texts.items() if accepts(constraint, speaker.tokenizer, text)}
        assert found == set(expected.split()) & texts.keys()


@every_family
def test_only_a_strict_tool_keeps_its_order(speakers, name):
    speaker, properties = speakers(name), {"b": {"type": "integer"}, "a": {"type": "integer"}}
    for strict in False, True:
        tools = [tool("f", properties, "ab", strict)]
        text = speaker.writes(assistant(("f", {"a": 1, "b": 2}), thought="Hm."), tools)
        assert accepts(speaker.ask(tools).constraint, speaker.tokenizer, text) != strict


@pytest.mark.parametrize(
    ("name", "text", "thought", "content"),
    [
        ("gptoss", "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f"
            "<|constrain|>json<|message|>{}",
            "Hm.",
            "Wait.",
        ),
        ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {}}', "", ""),
        ("list_with_ids", '[TOOL_CALLS][{"name": "f", "arguments": {}}]', "", ""),
        ("granite", 'Wait.<tool_call>[{"name": "f", "arguments": {}}]', "", "Wait."),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {}}]', "", ""),
        ("lfm2", "Wait.<|tool_call_start|>[f()]<|tool_call_end|>", "", "Wait."),
        (
            "qwen3_coder",
            "Wait.\n\n<tool_call>\n<function=f>\n</function>\n</tool_call>",
            "",
            "Wait.",
        ),
        (
            "gemma4",
            "<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:f{}<tool_call|>",
            "Hm.",
            "Wait.",
        ),
    ],
)
@every_spelling
def test_what_models_write_and_their_templates_do_not(
    speakers, markers, name, text, thought, content
):
    speaker = speakers(name, markers)
    asked = speaker.ask([tool("f", {})])
    text += "<|call|>" * (name == "gptoss" and markers != "special")
    text += "<|tool_response>" * (name == "gemma4" and markers != "special")
    assert parsed(asked.form, text) == (thought, content, [("f", {})])
    assert accepts(asked.constraint, speaker.tokenizer, text)
    check_every_split(speaker, asked.form, text)


@pytest.mark.parametrize(
    ("name", "end"), [("glm4moe", "<|observation|>"), ("gptoss", ""), ("gemma4_v5", "")]
)
def test_the_token_that_hands_over_ends_the_turn_though_it_is_no_end_of_sequence(
    speakers, name, end
):
    speaker = speakers(name, "added")
    text = speaker.writes(assistant(("plan_b", {}), thought="Hm."), TOOLS) + end
    constraint = speaker.ask(TOOLS).constraint
    for token in speaker.tokenizer.encode_fragment(text).tolist():
        assert not constraint.exhausted
        constraint.advance(token)
    assert speaker.tokenizer.token_bytes[token] in (
        b"<|observation|>",
        b"<|call|>",
        b"<|tool_response>",
    )
    assert constraint.exhausted


def test_the_space_after_a_block_that_the_prompt_closes_is_no_content(speakers):
    speaker = speakers("glm4moe")
    asked = speaker.ask(thinks=False, regex="\n?Yes")
    assert asked.form.thinking is Thinking.CLOSING
    assert accepted(asked.constraint, speaker.tokenizer, ["Yes", "\nYes"]) == ["\nYes"]
    assert [parsed(asked.form, text)[1] for text in ("\nYes", "\n\nYes")] == ["Yes", "\nYes"]


def test_a_prefill_is_past_its_header(speakers):
    speaker, messages = speakers("gptoss"), [QUESTION, {"role": "assistant", "content": "It"}]
    asked = speaker.ask(messages=messages, regex=" is")
    assert asked.prompt.endswith("<|channel|>final<|message|>It")
    assert accepts(asked.constraint, speaker.tokenizer, " is")
    asked = speaker.ask(TOOLS, messages)
    text = " is.<|end|><|start|>assistant to=functions.plan_b<|message|>{}"
    assert accepts(asked.constraint, speaker.tokenizer, text)
    assert parsed(asked.form, text) == ("", " is.", [("plan_b", {})])


def test_no_text_that_closes_a_raw_string_overlaps_itself():
    """Or a string that ends in its first half would be read as closed too soon."""
    quotes = [quote for each in NOTATIONS.values() for quote in each.keys + each.strings]
    for _, closing, _ in quotes:
        assert not any(closing.endswith(closing[:n]) for n in range(1, len(closing))), closing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_6", "qwen3_5"),
        ("glm4moe", "glm4moe"),
        ("gptoss", "gptoss"),
        ("gemma4_v5", "gemma4"),
        ("llama3_1", "llama3"),
    ],
)
def test_transformers_reads_the_same(speakers, trl, name, reference):
    from transformers.utils.chat_parsing import parse_response

    source = (trl / "chat_template_utils.py").read_text(encoding="utf-8")
    # Importing it would need trl's own dependencies, so only these definitions are run.
    names = rf"_XML_INLINE_VALUE_PARSER|{reference}_template"
    definitions = re.findall(rf"^(?:{names}) = .*?^[)}}]", source, re.M | re.S)
    exec("\n".join(definitions), found := {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True})
    speaker = speakers(name)
    arguments = {key: ARGUMENTS[key] for key in ("count", "dry", "unit", "zip", "stops")}
    asked = speaker.ask(TOOLS)
    text = speaker.writes(assistant(("plan", arguments), thought="Hm."), TOOLS)
    ended = text + "<|eot_id|>" * (name == "llama3_1")
    theirs = parse_response(ended, found[f"{reference}_template"], prefix=asked.prompt, tools=TOOLS)
    thought, _, calls = parsed(asked.form, text)
    assert [tuple(call["function"].values()) for call in theirs["tool_calls"]] == calls
    assert theirs.get("reasoning_content", theirs.get("thinking", "")) == thought


@pytest.mark.slow
def test_every_template_gets_its_own_form_or_a_warning(sources, llama_cpp, vocabularies):
    more = {
        path.stem: path.read_text("utf-8") for path in llama_cpp.glob("models/templates/*.jinja")
    }
    tools = [tool("f", {"a": {"type": "string"}, "b": {"type": "array"}}), tool("g", {})]
    calls = [("f", {"a": "12 <b>\né", "b": [{"c": None}, "d"]}), ("g", {})]
    outcomes = {"own": [], "warns": [], "has none": [], "refuses a question": []}
    for name, source in [*sources.items(), *more.items()]:
        speaker = Speaker(source, *vocabularies["special"])
        traits = speaker.template._templates["default"].traits
        if QUESTION["content"] not in traits.probe([QUESTION], prompt=True) and not traits.calls:
            outcomes["refuses a question"].append(name)
            continue
        asked = speaker.ask(tools, thinks=False, tool_choice="required")
        if asked.form.calls is FALLBACK_FORM:
            assert asked.warnings or not traits.writes_calls, name
            outcomes["warns" if asked.warnings else "has none"].append(name)
            continue
        outcomes["own"].append(name)
        if traits.writes_calls:
            given = calls[: 1 + bool(asked.form.calls.betweens)]
            text = speaker.renders([QUESTION, assistant(*given)], tools).rpartition(
                QUESTION["content"]
            )[2]
            assert parsed(asked.form._replace(thinking=Thinking.OVER), text)[2] == given, name
    print(json.dumps({outcome: len(names) for outcome, names in outcomes.items()}))
    assert len(outcomes["own"]) > 2 * len(outcomes["warns"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"]
)
@every_spelling
def test_mistrals_own_templates_with_ids(llama_cpp, vocabularies, name, markers):
    source = (llama_cpp / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    speaker = Speaker(source, *vocabularies[markers])
    asked = speaker.ask(TOOLS)
    (calls,) = some_calls(asked.form)
    text = speaker.writes(assistant(*calls), TOOLS)
    assert parsed(asked.form, text) == ("", "", calls)
    assert accepts(asked.constraint, speaker.tokenizer, text)
    check_every_split(speaker, asked.form, text)
