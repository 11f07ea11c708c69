"""The grammars of tool calls and reasoning, checked with the splitter that reads their output."""

import json
import random
from itertools import permutations

import jsonschema
import pytest

from logitd._grammar.compiler import Grammars
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._protocol.warnings import Warnings
from logitd._text.chat.forms import ReplyForm, Thinking
from logitd._text.chat.known_forms import FALLBACK_FORM
from logitd._text.chat.reply import ReplySplitter
from logitd._text.chat.template import ChatTemplate
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.grammar.walks import (
    accepted,
    accepts,
    allowed,
    can_produce,
    check_retreats,
    random_walk,
)
from tests.support.tiny import CHAT_TEMPLATE, EOS, write_byte_level_tokenizer
from tests.text.templates import BARE, CLOCK, QUESTION, SPECIAL, TAGGED, WEATHER

TOOLS = [WEATHER, CLOCK]
TAGGED_FORM = ReplyForm(calls=FALLBACK_FORM)


@pytest.fixture(params=[CHAT_TEMPLATE, TAGGED, BARE, SPECIAL], ids=["none", "tag", "bare", "id"])
def form(request, tokenizer):
    return ChatTemplate({"default": request.param}, tokenizer).render([QUESTION], tools=TOOLS).form


def calls_of(grammars, tools, choice, form, parallel=True, warnings=None):
    names = [choice["name"]] if isinstance(choice, dict) else None
    return grammars.tool_calls(
        tools,
        form._replace(must_call=choice != "auto"),
        warnings or Warnings(),
        callable_names=names,
        several=parallel and not names,
    )[0]


def calls_in(text, form):
    splitter = ReplySplitter(form)
    pieces = splitter.feed(text.encode()) + splitter.finish()
    names = [piece.text for piece in pieces if piece.kind == "name"]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind == "arguments"]
    return list(zip(names, arguments, strict=True))


def written(form, *arguments, name="weather"):
    calls = [f"{name}{form.calls.middles[0]}{json.dumps(each)}" for each in arguments]
    between = "".join(form.calls.betweens)
    return form.calls.openings[0] + between.join(calls) + form.calls.closings[0]


def test_required_calls_obey_their_functions(grammars, tokenizer, form):
    constraint = calls_of(grammars, TOOLS, "required", form)
    replies = [calls_in(random_walk(constraint, tokenizer, seed), form) for seed in range(20)]
    assert all(replies)
    calls = [call for calls in replies for call in calls]
    assert {name for name, _ in calls} == {"weather", "clock"}
    for name, arguments in calls:
        if name == "weather":
            jsonschema.validate(arguments, WEATHER["function"]["parameters"])
        assert list(arguments) == (["city"] if name == "weather" else [])


@pytest.mark.parametrize(("choice", "parallel"), [({"name": "weather"}, True), ("required", False)])
def test_a_named_function_or_no_parallel_calls_gives_one(
    grammars, tokenizer, form, choice, parallel
):
    constraint = calls_of(grammars, TOOLS, choice, form, parallel)
    replies = [calls_in(random_walk(constraint, tokenizer, seed), form) for seed in range(15)]
    assert {len(calls) for calls in replies} == {1}
    assert ({calls[0][0] for calls in replies} == {"weather"}) == parallel


def test_calls_may_be_parallel_where_the_template_writes_that(grammars, tokenizer, form):
    twice = written(form, {"city": "Oslo"}, {"city": "Rome"})
    constraint = calls_of(grammars, TOOLS, "required", form)
    assert can_produce(constraint, tokenizer, twice) == bool(form.calls.betweens)
    assert not can_produce(calls_of(grammars, TOOLS, "required", form, False), tokenizer, twice)


def test_auto_allows_any_text_but_only_valid_calls(grammars, tokenizer, form):
    constraint = calls_of(grammars, TOOLS, "auto", form)
    for text in "", "It is <not> {raining}.\n", written(form, {"city": "Oslo"}):
        assert can_produce(constraint, tokenizer, text)
    for text in written(form, {"city": 1}), written(form, {}, name="tide"), form.calls.openings[0]:
        assert not can_produce(constraint, tokenizer, text)
    later = "Let me look.\n" + written(form, {"city": "Oslo"})
    assert can_produce(constraint, tokenizer, later)
    assert calls_in(later, form) == ([("weather", {"city": "Oslo"})] if form.calls.tags else [])


def test_each_function_has_its_own_definitions(grammars, tokenizer, form):
    def tool(name, value):
        properties = {"x": {"$ref": "#/$defs/x"}}
        schema = {"properties": properties, "required": ["x"], "$defs": {"x": {"const": value}}}
        return {"function": {"name": name, "parameters": schema}}

    constraint = calls_of(grammars, [tool("a", 1), tool("b", 2)], "required", form, False)
    calls = [calls_in(random_walk(constraint, tokenizer, seed), form)[0] for seed in range(15)]
    assert {(name, arguments["x"]) for name, arguments in calls} == {("a", 1), ("b", 2)}


@pytest.mark.parametrize(
    ("function", "choice", "param", "message"),
    [
        ({"name": 'a"b'}, "auto", "tools[1].function.name", "quote"),
        (
            {"name": "a", "parameters": {"type": "array"}},
            "auto",
            "tools[1].function.parameters",
            "object",
        ),
        (
            {"name": "a", "parameters": {"not": {"required": ["x"]}}, "strict": True},
            "auto",
            "tools[1].function.parameters",
            "`not`",
        ),
    ],
)
def test_bad_tools_are_named(grammars, tokenizer, function, choice, param, message):
    tools = [WEATHER, {"function": function}]
    form = ChatTemplate({"default": TAGGED}, tokenizer).render([QUESTION], tools=tools).form
    with pytest.raises(RequestError, match=message) as caught:
        calls_of(grammars, tools, choice, form)
    assert caught.value.param == param


def weather(properties, required=(), strict=False, **keywords):
    parameters = {"properties": properties, "required": list(required)} | keywords
    return [{"function": {"name": "weather", "parameters": parameters, "strict": strict}}]


def with_members(form, names):
    """Written by hand, as a dict cannot hold a name twice."""
    members = ", ".join(f'"{name}": 1' for name in names)
    return written(form, None).replace("null", f"{{{members}}}")


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_unless_the_tool_is_strict(grammars, tokenizer, strict):
    listed = ["file", "count", "start"]
    tools = weather({name: {"type": "integer"} for name in listed}, ["start"], strict)
    constraint = calls_of(grammars, tools, "required", TAGGED_FORM)
    for length in range(5):
        for names in set(permutations([*listed, "file", "other"], length)):
            valid = "start" in names and "other" not in names and len(set(names)) == length
            in_order = [name for name in listed if name in names] == list(names)
            expected = valid and (in_order or not strict)
            assert accepts(constraint, tokenizer, with_members(TAGGED_FORM, names)) == expected


def test_nested_objects_and_unlisted_arguments_move_too(grammars, tokenizer):
    inner = {"type": "object", "properties": {"x": {}, "y": {}}, "required": ["x", "y"]}
    tools = weather({"a": inner, "b": {}}, ["a"], additionalProperties={"type": "null"})
    constraint = calls_of(grammars, tools, "required", TAGGED_FORM)
    good = {"z": None, "b": 1, "w": None, "a": {"y": 1, "x": 2}}
    texts = [written(TAGGED_FORM, each) for each in (good, good | {"z": 1}, good | {"a": {"y": 1}})]
    assert accepted(constraint, tokenizer, texts) == texts[:1]


def test_of_many_arguments_the_first_64_come_in_any_order(grammars, tokenizer):
    names = [f"p{number}" for number in range(70)]
    constraint = calls_of(
        grammars, weather({name: {} for name in names}, names[:67]), "required", TAGGED_FORM
    )
    shuffled = random.Random(0).sample(names[:64], 64)
    orders = [[*shuffled, *names[64:]], [*shuffled, *names[64:66]], [*shuffled[1:], *names[64:]]]
    texts = [with_members(TAGGED_FORM, order) for order in orders]
    assert accepted(constraint, tokenizer, texts) == texts[:1]


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("pattern", {"type": "string", "pattern": r"^(?=.*\d)", "maxLength": 2}, "ab", "abc"),
        ("uniqueItems", {"items": {"type": "null"}, "uniqueItems": True}, [None, None], [1]),
        ("not", {"type": "integer", "not": {"const": 1}}, 1, "1"),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "1"),
        ("format", {"type": "string", "format": "shoe"}, "a", 1),
        ("$ref", {"type": "string", "$ref": "other.json"}, "a", 1),
        ("required", {"type": "string", "required": True}, "a", 1),
        ("multipleOf", {"type": "integer", "multipleOf": 123456789, "minimum": 1}, 1, 0),
        ("patternProperties", {"type": "object", "patternProperties": {"(?!a)": {}}}, {"a": 1}, 1),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(
    grammars, tokenizer, keyword, schema, good, bad
):
    for _ in range(2):  # The second time it is cached.
        warnings = Warnings()
        tools = weather({"x": schema})
        constraint = calls_of(grammars, tools, "required", TAGGED_FORM, warnings=warnings)
        (warning,) = warnings.field()["warnings"]
        assert f"`{keyword}`" in warning["message"]
        assert "'weather'" in warning["message"]
    texts = [written(TAGGED_FORM, {"x": value}) for value in (good, bad)]
    assert accepted(constraint, tokenizer, texts) == texts[:1]
    with pytest.raises(RequestError) as caught:
        calls_of(grammars, weather({"x": schema}, strict=True), "required", TAGGED_FORM)
    assert f"`{keyword}`" in caught.value.message


def calls_or_json(grammars, form, schema):
    form = form._replace(formatted=True)
    calls, functions = grammars.tool_calls(TOOLS, form, Warnings())
    form = form._replace(functions=functions)
    return grammars.either(calls, grammars.json_schema(schema, "response_format", form), form), form


def test_a_reply_is_calls_or_content_in_the_format(grammars, tokenizer, form):
    constraint, form = calls_or_json(grammars, form, {"type": "object"})
    call, wrong = (written(form, {"city": city}) for city in ("Oslo", 1))
    contents = ['{"name": "Ann"}', '{"name": "weather"}', json.dumps({"a": "<tool_call><call>"})]
    for content in contents:
        assert can_produce(constraint, tokenizer, content)
        assert calls_in(content, form) == []
    assert can_produce(constraint, tokenizer, call)
    assert calls_in(call, form) == [("weather", {"city": "Oslo"})]
    for text in wrong, "Sunny.", f"So. {call}", "{}" + call:
        assert not accepts(constraint, tokenizer, text)


def test_the_choice_between_calls_and_content_can_be_taken_back(grammars, tokenizer, form):
    start, _ = calls_or_json(grammars, form, {"enum": [{"name": "Ann"}, [1]]})
    for seed in range(6):
        check_retreats(start, tokenizer, seed, 30)


@pytest.fixture(scope="module", params=["text", "added", "special"])
def thinker(request, tmp_path_factory):
    """A tokenizer and its grammars, for each way in which models spell the reasoning tags."""
    tmp_path = tmp_path_factory.mktemp("thinker")
    write_byte_level_tokenizer(tmp_path)
    if request.param != "text":
        path = tmp_path / "tokenizer_config.json"
        tags = {
            str(420 + number): {"content": tag, "special": request.param == "special"}
            for number, tag in enumerate(["<think>", "</think>"])
        }
        path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": tags}))
    tokenizer = Tokenizer.load(tmp_path)
    return tokenizer, Grammars(tokenizer, tokenizer.size, Limits())


def test_a_grammar_starts_after_the_reasoning(thinker):
    tokenizer, grammars = thinker
    thought = "Hm, {not} JSON.\n</think>\n\n"
    cases = [
        '{"a": 1}',
        f'{thought}{{"a": 1}}',
        f'<think>{thought}{{"a": 1}}',
        f"<think>{thought}no",
    ]
    expected = {
        Thinking.OVER: [True, False, False, False],
        Thinking.UNEXPECTED: [True, False, False, False],
        Thinking.POSSIBLE: [True, False, True, False],
    }
    for thinking, verdicts in expected.items():
        constraint = grammars.json_object("response_format", ReplyForm(thinking))
        assert [can_produce(constraint, tokenizer, text) for text in cases] == verdicts

    constraint = grammars.json_object("response_format", ReplyForm(Thinking.OPEN))
    assert [can_produce(constraint, tokenizer, text) for text in cases[:2]] == [False, True]
    for token in tokenizer.encode_fragment(cases[1]).tolist():
        assert EOS not in allowed(constraint, tokenizer)
        constraint.advance(token)
    assert constraint.exhausted


def test_a_call_that_is_only_thought_of_is_free_text(thinker):
    tokenizer, grammars = thinker
    form = ChatTemplate({"default": TAGGED}, tokenizer).render([QUESTION], tools=TOOLS).form
    form = form._replace(thinking=Thinking.POSSIBLE)
    constraint = calls_of(grammars, TOOLS, "auto", form)
    thought = "<think>A <call> then?</think>\n\n"
    assert accepts(constraint, tokenizer, thought + written(form, {"city": "Oslo"}))
    assert accepts(constraint, tokenizer, thought + "No.")
    assert not accepts(constraint, tokenizer, thought + "A <call> then?")


def test_calls_or_content_wait_for_the_reasoning(thinker):
    tokenizer, grammars = thinker
    constraint, form = calls_or_json(grammars, TAGGED_FORM._replace(thinking=Thinking.OPEN), {})
    call = written(form, {"city": "Oslo"})
    texts = [f"Hm, {call}.</think>\n\n{answer}" for answer in (call, "[1]", "No.")]
    assert accepted(constraint, tokenizer, texts) == texts[:2]
