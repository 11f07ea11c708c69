"""Objects, arrays, unions and references, against `jsonschema` and llguidance's own translation."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._protocol.errors import RequestError
from logitd._protocol.warnings import Warnings
from logitd._text.chat.forms import ReplyForm
from logitd._text.chat.known_forms import FALLBACK_FORM
from tests.grammar.test_constraints import PERSON
from tests.grammar.test_strings import values_accepted
from tests.grammar.walks import accepted, allowed, finished_walks, random_walk
from tests.support.tiny import EOS

NULL, TEXT = {"type": "null"}, {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def tagged(tag, required=("kind",), **properties):
    properties = {"kind": {"const": tag}} | properties
    return {"type": "object", "properties": properties, "required": list(required)}


def tree(required=("kind",), **union):
    branches = [{"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/fork"}]
    node = {"oneOf": branches} | union
    fork = tagged("fork", required, kids={"type": "array", "items": node})
    return node | {"$defs": {"leaf": tagged("leaf", required), "fork": fork}}


TREES = [{"kind": "leaf"}, {"kind": "fork", "kids": [{"kind": "fork"}, {"kind": "leaf"}]}]
NOT_TREES = [{}, {"kind": "fork", "kids": [{}]}, {"kind": "twig"}]


@pytest.mark.parametrize(
    ("schema", "inside", "outside"),
    [
        (TEXT | {"nullable": True}, ["a", None], [1]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        ({"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": TEXT}}, ["a", None], [1]),
        ({"properties": {"nullable": TEXT}}, [{"nullable": "a"}], [{"nullable": None}]),
        (tree(), TREES, NOT_TREES),
        (tree(type="object"), TREES, NOT_TREES),
        (tree(required=()), TREES, NOT_TREES),
        (tree(required=(), discriminator={"propertyName": "kind"}), TREES, NOT_TREES),
        ({"oneOf": [{"const": n} for n in range(3000)]}, [0, 2999], [3000]),
        ({"oneOf": [TEXT | {"pattern": "^a"}, TEXT | {"pattern": "^b"}]}, ["a", "b"], ["c"]),
        (
            {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        ({"propertyNames": TEXT}, [{"a": 1}], []),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{}, {"a": 1, "b": 2}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}}, [{"a": 1, "b": 2}], [{"ab": 1}]),
        ({"propertyNames": False}, [{}], [{"a": 1}]),
        (TEXT | {"format": "path", "deprecated": True}, ["a b"], [1]),
        (TEXT | {"format": "cuid2", "pattern": "^[a-z]+$"}, ["a"], ["A"]),
        (TEXT | {"$schema": "http://json-schema.org/schema#"}, ["a"], [1]),
        (TEXT | {"$schema": "https://example.com/mine", "id": {"a": 1}}, ["a"], [1]),
        (TEXT | DRAFT_4 | {"if": TEXT, "then": False}, ["a"], [1]),
        ({"if": TEXT, "dependencies": {}, "not": False, "unevaluatedItems": True}, ["a", [1]], []),
        ({"uniqueItems": True, "maxItems": 1}, [[1]], [[1, 2]]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        ({"items": [TEXT, {"$ref": "#/items/0"}], "additionalItems": False}, [["a"]], [["a", 1]]),
        ({"$ref": "#a", "$defs": {"x": TEXT | {"$anchor": "a"}}}, ["a"], [1]),
        ({"$ref": "b", "$id": "http://a/a", "$defs": {"x": TEXT | {"$id": "b"}}}, ["a"], [1]),
        ({"$ref": DRAFT_4["$schema"] + "/definitions/positiveInteger"}, [1], [-1]),
        ({"items": {"$ref": "#", "maxItems": 1}, "type": "array"}, [[[[]], []]], [[[[], []]]]),
        (
            CLOSED
            | {"properties": dict.fromkeys("abc", NULL), "minProperties": 2, "maxProperties": 2},
            [dict.fromkeys(names) for names in ("ab", "ac", "bc")],
            [dict.fromkeys(names) for names in ("", "b", "abc")],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_values(grammars, tokenizer, schema, inside, outside):
    assert values_accepted(grammars, tokenizer, schema, inside + outside) == inside


@pytest.mark.parametrize(
    "keywords",
    [
        {"patternProperties": {"^(a|b)$": {}}},
        {"patternProperties": {"^a$": {}, "^c$": False}},
        {"patternProperties": {"": False}, "properties": {}, "additionalProperties": True},
        {"properties": {"a": NULL, "b": {"$ref": "#/$defs/endless"}}},
        {"properties": {"a": NULL, "b": TEXT | {"pattern": "^a$", "minLength": 2}}},
    ],
    ids=str,
)
def test_no_comma_leads_to_a_dead_end(grammars, tokenizer, keywords):
    endless = {"type": "array", "items": {"$ref": "#/$defs/endless"}, "minItems": 1}
    schema = (
        CLOSED | {"properties": {"a": NULL, "b": NULL}, "$defs": {"endless": endless}} | keywords
    )
    for text in finished_walks(grammars.json_schema(schema, "p"), tokenizer, 10, favoured=b',"'):
        jsonschema.validate(json.loads(text), schema)


def test_a_listed_name_cannot_return_in_another_spelling(grammars, tokenizer):
    constraint = grammars.json_schema({"properties": {"a": NULL}}, "p")
    assert accepted(constraint, tokenizer, ['{"b": 1}', '{"\\u0061": 1}']) == ['{"b": 1}']


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([{}, False, NULL, TEXT])

    def names():
        return rng.sample("abc", rng.randint(0, 2))

    keywords = {
        "type": lambda: rng.sample(["object", "array", "string", "integer", "null"], 2),
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {rng.choice(["^a", "^[bc]$"]): inner()},
        "required": names,
        "enum": lambda: rng.sample([None, True, 1, 2.5, "a", "bb", [1], {"a": None}], 3),
        "$ref": lambda: "#/$defs/shared",
        **dict.fromkeys(["additionalProperties", "items", "propertyNames"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(
            [
                end + noun
                for end in ("min", "max")
                for noun in ("Items", "Properties", "Length", "imum")
            ],
            lambda: rng.randint(0, 2),
        ),
    }
    return {name: keywords[name]() for name in rng.sample(list(keywords), rng.randint(1, 4))}


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_random_schemas_let_out_only_valid_values(grammars, tokenizer, block):
    checked = 0
    for seed in range(150 * block, 150 * (block + 1)):
        rng = random.Random(seed)
        shared = {"properties": {"a": {"$ref": "#"}}, "maxItems": 1}
        schema = random_schema(rng, 2) | {"$defs": {"shared": shared}}
        try:
            constraint = grammars.json_schema(schema, "p")
        except RequestError:
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for walk in range(4):
            if text := random_walk(
                constraint, tokenizer, seed + walk, limit=60, favoured=b'"{}[],a'
            ):
                assert validator.is_valid(json.loads(text)), (schema, text)
                checked += 1
    assert checked > 250


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        CLOSED | {"properties": {"a": {"enum": ["x\n", 1, None]}, "b": {"type": "boolean"}}},
        {"allOf": [{"properties": {"b": TEXT}}], "properties": {"a": NULL}, "required": ["a", "b"]}
        | {"type": "object", "maxProperties": 2},
        {"type": "array", "prefixItems": [TEXT | {"format": "uuid"}], "items": TEXT, "maxItems": 3},
        {
            "type": "object",
            "additionalProperties": {"type": "integer", "minimum": -9, "maximum": 99},
        },
    ],
    ids=lambda value: str(value)[:40],
)
def test_masks_are_llguidances_own_where_it_is_right(grammars, tokenizer, schema):
    """A seed's draws depend on the mask, so it must not move between releases."""
    options = {"x-guidance": {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}}
    theirs = LLTokenizer(TokenizerWrapper(GrammarVocabulary(tokenizer, tokenizer.size)))
    for seed in range(4):
        rng, constraint = random.Random(seed), grammars.json_schema(schema, "p")
        reference = LLMatcher(theirs, f"start: %json {json.dumps(schema | options)}")
        for _ in range(80):
            if constraint.exhausted:
                break
            tokens = allowed(constraint, tokenizer)
            bias = np.frombuffer(reference.compute_logit_bias(), np.uint8)
            assert tokens == np.flatnonzero(bias).tolist()
            closing = [token for token in tokens if tokenizer.token_bytes[token] == b'"']
            token = rng.choice(closing if closing and rng.random() < 0.3 else tokens)
            assert token != EOS
            constraint.advance(token)
            reference.consume_token(token)


def many(count, each=lambda _: TEXT, required=True):
    names = [f"p{number}" for number in range(count)]
    properties = {name: each(number) for number, name in enumerate(names)}
    return CLOSED | {"properties": properties, "required": names * required}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (lambda: many(15_000, required=False), "15,000 optional `properties` in a row"),
        (lambda: many(5_000, lambda n: {"type": "number", "maximum": n}), "too large"),
        (lambda: {"prefixItems": [{}] * 100_000}, "more than 20,000 rules"),
        (
            lambda: {
                "allOf": [{"anyOf": [{"required": [c]}, {"minProperties": 1}]} for c in "a" * 40]
            },
            "combine in too many ways",
        ),
        (lambda: {"type": "integer", "multipleOf": 123456789}, "`multipleOf`"),
    ],
)
def test_a_huge_schema_is_refused_in_plain_words(grammars, schema, message):
    with pytest.raises(RequestError, match=message):
        grammars.json_schema(schema(), "p")


def test_too_many_tools_are_refused(grammars):
    tools = [{"function": {"name": f"f{number}"}} for number in range(5_000)]
    with pytest.raises(RequestError, match="5,000 tools, and the limit is 2,000"):
        grammars.tool_calls(tools, ReplyForm(calls=FALLBACK_FORM), Warnings())


def test_large_schemas_work_to_the_end(grammars, tokenizer):
    assert values_accepted(grammars, tokenizer, many(2_000, required=False), [{"p1999": "a"}])
    assert values_accepted(grammars, tokenizer, {"enum": [*map(str, range(30_000))]}, ["29999"])
    wide = grammars.json_schema(many(15_000), "p")
    assert 15_000 * len('"p0":') < wide.size < 2 << 20
    assert allowed(wide, tokenizer)
