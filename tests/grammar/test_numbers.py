"""The numbers that a schema allows, against exact arithmetic."""

import json
import math
import random
import re
from fractions import Fraction

import pytest

from tests.grammar.walks import accepted, accepts, allowed, finished_walks

HOLDS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, step: value % step == 0,
}


def fits(text, schema):
    bounds = schema.keys() & HOLDS.keys()
    return all(HOLDS[name](Fraction(text), Fraction(repr(schema[name]))) for name in bounds)


def decimal(rng):
    whole = rng.choice(["0", "0", "1", "9", "10", "19", "99", "100", "250"])
    fraction = "".join(rng.choices("0159", k=rng.randint(0, 3)))
    return rng.choice(["", "", "-"]) + whole + f".{fraction}".rstrip(".")


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_range_holds_exactly_the_numbers_within_it(grammars, tokenizer, kind):
    rng = random.Random(0)
    for _ in range(60):
        ends = sorted([decimal(rng), decimal(rng)], key=float)
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        bounds = rng.sample(list(zip(names, map(float, ends), strict=True)), rng.randint(1, 2))
        schema = {"type": [kind, "null"], **dict(bounds)}
        near = [end[:n] + extra for end in ends for n in range(1, 9) for extra in ("", "0", "1")]
        texts = {*near, *(decimal(rng) for _ in range(30))}
        shape = r"-?(0|[1-9]\d*)" + (r"(\.\d+)?" if kind == "number" else "")
        texts = [t for t in texts if re.fullmatch(shape, t) and (float(t) or t[0] != "-")]
        if ends[0] != ends[1]:
            found = accepted(grammars.json_schema(schema, "p"), tokenizer, texts)
            assert found == [text for text in texts if fits(text, schema)], schema


@pytest.mark.parametrize(
    ("keywords", "inside", "outside"),
    [
        ({"maximum": 0.99}, ["0.9", "0.99", "0.990", "-0.10"], ["0.991", "1"]),
        ({"maximum": 3.4e38}, ["1.5", "3.4e38", "3.4e+38", "-1e300"], ["3.41e38", "1e39"]),
        ({"minimum": 1e20}, ["1e20", "2.5E+21"], ["9.9e19", "100", "1e309"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-30}, ["1e-30", "9.5e-31"], ["0", "2e-30", "1e-400"]),
        ({"exclusiveMaximum": 1}, ["0." + "9" * 15], ["0." + "9" * 17]),
        ({"maximum": 5, "exclusiveMaximum": True}, ["4.9"], ["5"]),
        ({"multipleOf": 0.01, "maximum": 0.99}, ["0.9", "0.99", "-3"], ["0.905", "1"]),
        ({"multipleOf": 0.05, "minimum": 0.5, "maximum": 0.57}, ["0.5", "0.55"], ["0.57", "0.6"]),
        ({"multipleOf": 2500}, ["0", "7500", "-1002500"], ["500", "12000", "02500"]),
        ({"multipleOf": 86400, "minimum": 1, "maximum": 10**6}, ["172800"], ["0", "86401"]),
        ({"multipleOf": 3600, "minimum": 0}, ["1700002800"], ["-3600", "3601"]),
        ({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}]}, ["12", "-24"], ["4", "6"]),
        ({"enum": [2**53 + 1, 1e-7, 2.0]}, [str(2**53 + 1), "0.0000001", "2"], [str(2**53)]),
        ({"type": "integer", "minimum": 10**18}, [str(10**18)], [str(10**18 - 1), str(10**19)]),
        ({}, ["-0", "1e5", "1.5E-07", "1.7976931348623157e308"], ["2e308", "1e999", "01", "1."]),
        ({}, ["1" * 17, "0." + "0" * 20 + "1" * 17], ["1" * 18, "1." + "1" * 17, "0." + "0" * 21]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_numbers(grammars, tokenizer, keywords, inside, outside):
    constraint = grammars.json_schema({"type": "number"} | keywords, "p")
    assert accepted(constraint, tokenizer, inside + outside) == inside


BOUNDED = [
    {"type": "number"},
    {"type": "integer"},
    {"type": "number", "exclusiveMinimum": 1},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38},
    {"type": "integer", "multipleOf": 7},
    {"type": "number", "multipleOf": 0.25},
    {"type": "integer", "multipleOf": 10**6},
]


@pytest.mark.parametrize("schema", BOUNDED, ids=str)
@pytest.mark.parametrize("digit", [b"0", b"9"])
def test_a_model_that_repeats_a_digit_ends_with_a_valid_number(grammars, tokenizer, schema, digit):
    constraint = grammars.json_schema(schema, "p")
    for text in finished_walks(constraint, tokenizer, 12, limit=50, favoured=digit + b"."):
        assert math.isfinite(value := json.loads(text))
        assert fits(repr(value), schema)
        assert len(re.sub(r"[eE].*|\D", "", text).lstrip("0")) <= 17


@pytest.mark.parametrize("start", ['{"a": ', '{"a": [0.', '{"a": {"b": 1e-'])
@pytest.mark.parametrize("digit", [b"0", b"1"])
def test_digits_run_out_where_any_value_is_allowed(grammars, tokenizer, start, digit):
    token = tokenizer.token_bytes.index(digit)
    inline = grammars.grammar("start: %json {}", "p")
    for constraint in grammars.json_object("p"), grammars.json_schema({}, "p"), inline:
        assert accepts(constraint, tokenizer, json.dumps({"1" * 50: "0" * 50}))
        for each in tokenizer.encode_fragment(start).tolist():
            constraint.advance(each)
        count = 0
        while count < 30 and token in allowed(constraint, tokenizer):
            constraint.advance(token)
            count += 1
        assert 0 < count <= (20 if digit == b"0" else 17)
