"""Whatever the grammar lets a model write is read as arguments that fit their schema."""

import json
import random

import jsonschema
import pytest

from logitd._protocol.errors import RequestError
from logitd._text.chat.forms import Thinking
from tests.forms.models import FAMILIES, MARKERS, assistant, parsed, read, tool
from tests.grammar.walks import accepted, allowed, can_produce, check_retreats

TEXT = {"type": "string", "maxLength": 6}
TREE = {
    "type": "object",
    "properties": {"v": {"type": "boolean"}, "kids": {"$ref": "#/$defs/kids"}},
    "additionalProperties": False,
}
SCHEMAS = {
    "scalars": {
        "properties": {
            "s": {"type": "string"},
            "short": TEXT | {"minLength": 2},
            "n": {"type": "number", "minimum": -1, "maximum": 1},
            "m": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99},
            "e": {"enum": ["1", "a'b\"c\\d\n", "", "true"]},
        },
        "required": ["s", "short", "n", "m", "e"],
    },
    "unions": {
        "properties": {
            "a": {"anyOf": [TEXT, {"type": "integer", "minimum": 5}]},
            "b": {"type": ["string", "null", "boolean"], "maxLength": 5},
            "c": {"anyOf": [TEXT, {"type": "array", "items": TEXT, "maxItems": 1}]},
            "d": {"anyOf": [{"type": "string", "pattern": "^[0-9.]{1,3}$"}, {"const": 2.5}]},
            "any": {},
        },
        "required": ["a", "b", "c", "d"],
    },
    "patterns": {
        "properties": {
            "p": {"type": "string", "pattern": r"""^['"\\\n<a]{2,4}$"""},
            "in": {
                "type": "array",
                "items": {"type": "string", "pattern": r"^[^a-z]{2}$"},
                "maxItems": 2,
            },
            "day": {"type": "string", "format": "date"},
            "ip": {"type": "string", "format": "ipv4"},
        },
        "required": ["p", "in"],
    },
    "nested": {
        "properties": {"tree": {"$ref": "#/$defs/tree"}, "it's": {"type": "null"}},
        "required": ["tree"],
        "$defs": {
            "tree": TREE,
            "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
        },
    },
    "unlisted": {
        "properties": {
            "a": {"type": "object", "additionalProperties": {"type": "null"}, "maxProperties": 1}
        },
        "patternProperties": {"^x[0-9]$": {"type": "string", "maxLength": 1}},
        "additionalProperties": {"type": "integer"},
        "maxProperties": 2,
    },
    "branches": {
        "anyOf": [
            {
                "properties": {"k": {"const": k}, "v": v},
                "required": ["k", "v"],
                "additionalProperties": False,
            }
            for k, v in [("a", {"type": "string", "pattern": "^[1a]$"}), ("b", {"const": 1})]
        ]
    },
}
NOTATED = ["qwen3_coder", "glm4_7", "gemma4_v5", "lfm2_2_5_v4"]


def walk(asked, tokenizer, seed, limit=300):
    """Draws at random, but goes on with markup that it has begun, or no string would ever end."""
    rng, constraint, data = random.Random(seed), asked.constraint.copy(), b""
    form, notation = asked.form, asked.form.calls.notation
    quotes = notation.keys + notation.strings if notation else ()
    ends = [form.reasoning.closing, *(quote.closing for quote in quotes), *"\"']}1", "null", "True"]
    planned = []
    for _ in range(limit):
        if constraint.exhausted:
            return data
        if not planned and rng.random() < 0.4:
            planned = tokenizer.encode_fragment(rng.choice(ends)).tolist()
        candidates = allowed(constraint, tokenizer)
        if not planned or planned[0] not in candidates:
            planned = [rng.choice(candidates)]
        if (token := planned.pop(0)) in tokenizer.eos_ids:
            return data
        constraint.advance(token)
        data += tokenizer.token_bytes[token]
    return None


def check_walks(speaker, schemas, seeds):
    tools = [tool(name, {}) for name in schemas]
    for each in tools:
        each["function"]["parameters"] = SCHEMAS[each["function"]["name"]]
    for name in schemas:
        choice = {"type": "function", "function": {"name": name}}
        asked = speaker.ask(tools, tool_choice=choice)
        replies = list(filter(None, (walk(asked, speaker.tokenizer, seed) for seed in seeds)))
        assert len(replies) >= len(seeds) / 3, name
        for reply in replies:
            whole = _, content, ((called, text),) = read(asked.form, [reply])
            assert (content, called) == ("", name)
            jsonschema.validate(
                json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker()
            )
            assert read(asked.form, [bytes([byte]) for byte in reply]) == whole


@pytest.mark.parametrize("name", FAMILIES.values(), ids=FAMILIES)
def test_walks_give_valid_arguments(speakers, name):
    check_walks(speakers(name), SCHEMAS if name in NOTATED else ["scalars"], range(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NOTATED, "glm4moe", "gptoss", "list_with_ids"])
@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_many_walks_give_valid_arguments(speakers, name, markers):
    check_walks(speakers(name, markers), SCHEMAS, range(3, 13))


@pytest.mark.parametrize("name", NOTATED)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "email"}, ["a.b@c.org"], ["a@"]),
        ({"type": "string", "format": "uri"}, ["https://a.org:80/b?c=d#e", "file:///a"], ["a b"]),
        ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["1"]),
        ({"type": "string", "format": "duration"}, ["P1DT2H", "PT5M"], ["P", "P1DT"]),
        ({"type": "string", "maxLength": 2}, ["é\n", "\\'"], ["abc"]),
        ({"type": ["string", "null"], "minLength": 2, "maxLength": 10**6}, ["a b"], ["a"]),
        ({"type": ["integer", "string"]}, [1, "1.5", "1 m", "-", "[", "None"], []),
        ({}, [1.5, None, "a b", [], {"a": {"b": "c"}}], []),
        ({"type": "integer", "multipleOf": 5}, [10], [11]),
    ],
    ids=range(9),
)
def test_values_that_fit_and_values_that_do_not(speakers, name, schema, good, bad):
    speaker, tools = speakers(name, "added"), [tool("f", {"x": schema})]
    asked = speaker.ask(tools)
    texts = [speaker.writes(assistant(("f", {"x": x}), thought="Hm."), tools) for x in good + bad]
    assert accepted(asked.constraint, speaker.tokenizer, texts) == texts[: len(good)]
    assert can_produce(asked.constraint, speaker.tokenizer, texts[0])
    assert [parsed(asked.form, text)[2][0][1]["x"] for text in texts[: len(good)]] == good


@pytest.mark.parametrize(
    ("name", "tools", "param", "message"),
    [
        ("lfm2", [tool("f(x)", {})], "name", "ends a name"),
        ("lfm2", [tool("f", {"a=b": {}})], "parameters", "cannot write the name 'a=b'"),
        ("glm4_7", [tool("f", {"a": {"const": "</arg_value>"}})], "parameters", "can write none"),
    ],
)
def test_what_a_form_cannot_write_is_refused_by_name(speakers, name, tools, param, message):
    with pytest.raises(RequestError, match=message) as caught:
        speakers(name).ask(tools)
    assert caught.value.param == f"tools[0].function.{param}"


def test_a_long_string_streams_though_it_could_have_been_null(speakers):
    asked = speakers("qwen3_coder").ask([tool("f", {"a": {"type": ["string", "null"]}})])
    text = b"<tool_call>\n<function=f>\n<parameter=a>\nnull and void\n</param"
    assert read(asked.form, [text]) == ("", "", [("f", '{"a": "null and void')])


def test_nesting_has_no_limit(speakers):
    form = speakers("gemma4").ask([tool("f", {"a": {}})]).form
    value = "[" * 5000 + "]" * 5000
    text = f"<|tool_call>call:f{{a:{value}}}<tool_call|>"
    assert read(form, [text.encode()])[2] == [("f", f'{{"a": {value}}}')]


@pytest.mark.parametrize("name", FAMILIES.values(), ids=FAMILIES)
def test_any_bytes_are_read_alike_in_any_chunks(speakers, name):
    form, rng = speakers(name).ask([tool("f", {"a": {}})]).form, random.Random(0)
    call = speakers(name).writes(
        assistant(("f", {"a": [{"b": "c"}]}), thought="Hm."), [tool("f", {})]
    )
    scraps = [*map(str.encode, [*MARKERS, *"\\\"'{[,\né1"]), b"\xe2\x80"]
    for _ in range(40):
        data = call.encode()
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.choice(scraps) + data[at + rng.randint(0, 3) :]
        each = form._replace(thinking=rng.choice([form.thinking, *Thinking]))
        assert read(each, [bytes([byte]) for byte in data]) == read(each, [data]), data


@pytest.mark.parametrize("name", ["gptoss", "glm4moe"])
def test_the_choice_between_calls_and_content_can_be_taken_back(speakers, name):
    speaker = speakers(name, "added")
    asked = speaker.ask([tool("f", {"a": TEXT})], thinks=False, regex="[ab]{1,3}")
    check_retreats(asked.constraint, speaker.tokenizer, 0, 25)
