"""The grammars of tool calls and reasoning, checked with the splitter that reads their output."""

import json

import jsonschema
import pytest

from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._steering.grammar import Grammars
from logitd._text.chat import ChatTemplate
from logitd._text.forms import ReplyForm, Thinking
from logitd._text.reply import ReplySplitter
from logitd._text.tokenizer import Tokenizer
from tests.steering.grammar.walks import accepts, allowed, can_produce, random_walk
from tests.support.tiny import CHAT_TEMPLATE, EOS, write_byte_level_tokenizer
from tests.text.templates import BARE, CLOCK, QUESTION, SPECIAL, TAGGED, WEATHER

TOOLS = [WEATHER, CLOCK]


@pytest.fixture(params=[CHAT_TEMPLATE, TAGGED, BARE, SPECIAL], ids=["none", "tag", "bare", "id"])
def form(request, tokenizer):
    return ChatTemplate({"default": request.param}, tokenizer).render([QUESTION], tools=TOOLS).form


def calls_in(text, form):
    splitter = ReplySplitter(form)
    pieces = splitter.feed(text.encode()) + splitter.finish()
    names = [piece.text for piece in pieces if piece.kind == "name"]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind == "arguments"]
    return list(zip(names, arguments, strict=True))


def written(form, *arguments, name="weather"):
    calls = [f"{name}{form.calls.middle}{json.dumps(each)}" for each in arguments]
    return form.calls.opening + (form.calls.between or "").join(calls) + form.calls.closing


def test_required_calls_obey_their_functions(grammars, tokenizer, form):
    constraint = grammars.tool_calls(TOOLS, "required", form)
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
    constraint = grammars.tool_calls(TOOLS, choice, form, parallel)
    replies = [calls_in(random_walk(constraint, tokenizer, seed), form) for seed in range(15)]
    assert {len(calls) for calls in replies} == {1}
    assert ({calls[0][0] for calls in replies} == {"weather"}) == parallel


def test_calls_may_be_parallel_where_the_template_writes_that(grammars, tokenizer, form):
    twice = written(form, {"city": "Oslo"}, {"city": "Rome"})
    constraint = grammars.tool_calls(TOOLS, "required", form)
    assert can_produce(constraint, tokenizer, twice) == (form.calls.between is not None)
    assert not can_produce(grammars.tool_calls(TOOLS, "required", form, False), tokenizer, twice)


def test_auto_allows_any_text_but_only_valid_calls(grammars, tokenizer, form):
    constraint = grammars.tool_calls(TOOLS, "auto", form)
    for text in "", "It is <not> {raining}.\n", written(form, {"city": "Oslo"}):
        assert can_produce(constraint, tokenizer, text)
    for text in written(form, {"city": 1}), written(form, {}, name="tide"), form.calls.opening:
        assert not can_produce(constraint, tokenizer, text)
    later = "Let me look.\n" + written(form, {"city": "Oslo"})
    assert can_produce(constraint, tokenizer, later)
    assert calls_in(later, form) == ([("weather", {"city": "Oslo"})] if form.calls.tag else [])


def test_each_function_has_its_own_definitions(grammars, tokenizer, form):
    def tool(name, value):
        properties = {"x": {"$ref": "#/$defs/x"}}
        schema = {"properties": properties, "required": ["x"], "$defs": {"x": {"const": value}}}
        return {"function": {"name": name, "parameters": schema}}

    constraint = grammars.tool_calls([tool("a", 1), tool("b", 2)], "required", form, False)
    calls = [calls_in(random_walk(constraint, tokenizer, seed), form)[0] for seed in range(15)]
    assert {(name, arguments["x"]) for name, arguments in calls} == {("a", 1), ("b", 2)}


@pytest.mark.parametrize(
    ("function", "choice", "param", "message"),
    [
        ({"name": "weather"}, "auto", "tools[1].function.name", "Two tools"),
        ({"name": 'a"b'}, "auto", "tools[1].function.name", "quote"),
        ({"name": "a"}, {"name": "b"}, "tool_choice", "'b'"),
        (
            {"name": "a", "parameters": {"type": "array"}},
            "auto",
            "tools[1].function.parameters",
            "object",
        ),
        (
            {"name": "a", "parameters": {"not": {"required": ["x"]}}},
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
        grammars.tool_calls(tools, choice, form)
    assert caught.value.param == param


@pytest.fixture(params=["text", "added", "special"])
def thinker(request, tmp_path):
    """A tokenizer and its grammars, for each way in which models spell the reasoning tags."""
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
    constraint = grammars.tool_calls(TOOLS, "auto", form)
    thought = "<think>A <call> then?</think>\n\n"
    assert accepts(constraint, tokenizer, thought + written(form, {"city": "Oslo"}))
    assert accepts(constraint, tokenizer, thought + "No.")
    assert not accepts(constraint, tokenizer, thought + "A <call> then?")
