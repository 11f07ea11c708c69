"""`pattern` and `format`."""

import datetime
import ipaddress
import json
import re

import pytest

from logitd._grammar.schema.scalars import formats
from logitd._protocol.errors import RequestError
from tests.grammar.walks import accepts, finished_walks


def values_accepted(grammars, tokenizer, schema, values):
    constraint = grammars.json_schema(schema, "p")
    return [v for v in values if accepts(constraint, tokenizer, json.dumps(v, ensure_ascii=False))]


# The verdicts are those of JavaScript's RegExp, except in the last group.
PATTERNS = [
    (r"^[a-z[\]]{1,8}$", ["a[]", "]"], ["A", "a" * 9]),
    (r"^[a&&b]$", ["a", "&"], ["c"]),
    (r"^[+--]$", [",", "-"], ["a"]),
    (r"^[\w-.]+$", ["a-."], ["/", "é"]),
    (r"^[[:alpha:]]$", [":]"], ["b"]),
    (r"^a{,2}}]$", ["a{,2}}]"], ["a}]"]),
    (r"^\_\ \<\/\e\8$", ["_ </e8"], [""]),
    (r"^\x4\u12\c$", ["x4u12\\c"], ["\x04"]),
    (r"^\cJ\0\101[\b]\x41\u00e9$", ["\n\0A\bAé"], []),
    (r"^[^][]?$", ["\n"], ["", "ab"]),
    (r"^.$", ["é", '"'], ["\n", "\r", "\u2028"]),
    (r"^\s\S$", ["\ufeffa", "\xa0\x85"], ["\x85a"]),
    (r'^[^"]+$', ["a\\\n"], ['"']),
    (r"^[^\\]+$", ['a"'], ["\\"]),
    (r"b+?|^a|(^|,)c$", ["xbx", "ax", "c", "x,c"], ["xa", "xc"]),
    (r"[a-c]{2,255}", ["xabx", "a" * 300], ["axb"]),
    (r"a*b{2,}c?", ["bb", "xabbb"], ["abc"]),
    (r"^(?<n>a)\ud83d\ude42$", ["a🙂"], ["a"]),
    # With the `u` flag, or from Python and Rust.
    (r"^\p{Lu}\u{1F642}.$", ["É🙂🙂"], ["é🙂🙂"]),
    (r"\A(?P<n>a)(?i)[b-c]d\z", ["aBD"], ["ABD", "abdz"]),
]


@pytest.mark.parametrize(("pattern", "inside", "outside"), PATTERNS, ids=lambda v: ascii(v)[:20])
def test_patterns_are_javascripts(grammars, tokenizer, pattern, inside, outside):
    assert values_accepted(grammars, tokenizer, {"pattern": pattern}, inside + outside) == inside
    # A key that matches takes null, and any other takes a number.
    rules = {"patternProperties": {pattern: {"type": "null"}}, "additionalProperties": {"const": 1}}
    right = [{key: None} for key in inside] + [{key: 1} for key in outside]
    wrong = [{key: 1} for key in inside] + [{key: None} for key in outside]
    assert values_accepted(grammars, tokenizer, rules, right + wrong) == right


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?=a)", "look-around"),
        ("(?<!a)b", "look-around"),
        (r"(a)\1", "back-reference"),
        (r"(?<n>a)\k<n>", "back-reference"),
        (r"\ba", "word boundary"),
        ("a^", "not at one of its ends"),
        ("[b-a]", "ends before it starts"),
        ("a**", "nothing to repeat"),
        ("a)", "closes nothing"),
        (r"\p{Shoe}", "property not found"),
    ],
)
def test_a_pattern_is_refused_with_the_cause(grammars, pattern, message):
    with pytest.raises(RequestError, match=f"(?s)`pattern`.*{message}"):
        grammars.json_schema({"pattern": pattern}, "p")


def parses(parse, text):
    try:
        parse(text)
    except ValueError:
        return False
    return True


def test_only_dates_that_exist(grammars, tokenizer):
    years = [*range(30), *range(0, 10_000, 100), *range(1990, 2030), 9999]
    dates = [f"{year:04}-02-{day}" for year in years for day in (28, 29)]
    dates += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, *range(28, 33))]
    real = [date for date in dates if parses(datetime.date.fromisoformat, date)]
    assert values_accepted(grammars, tokenizer, {"format": "date"}, dates) == real


def test_only_times_that_exist(grammars, tokenizer):
    times = ["23:59:59.123456789+05:30", "12:00:60Z", "24:00:00Z", "12:00:00." + "1" * 10 + "Z"]
    assert values_accepted(grammars, tokenizer, {"format": "time"}, times) == times[:1]
    moments = [f"2024-02-29T{time}" for time in times] + ["2023-02-29T12:00:00Z"]
    assert values_accepted(grammars, tokenizer, {"format": "date-time"}, moments) == moments[:1]


@pytest.mark.parametrize(
    ("name", "parse", "usual"),
    [
        (
            "ipvanyaddress",
            ipaddress.ip_address,
            ["10.0.0.1", "::1", "2001:db8::", "1:2:3:4:5:6:7:8"],
        ),
        ("ipvanyinterface", ipaddress.ip_interface, ["10.0.0.1/8", "fe80::1/64"]),
        ("ipvanynetwork", ipaddress.ip_network, ["172.16.0.0/12", "0.0.0.0/0", "2001:db8::/32"]),
    ],
)
def test_addresses(grammars, tokenizer, name, parse, usual):
    schema = {"type": "string", "format": name}
    assert values_accepted(grammars, tokenizer, schema, usual) == usual
    for text in finished_walks(grammars.json_schema(schema, "p"), tokenizer, 40):
        parse(json.loads(text))


@pytest.mark.parametrize("name", formats.PATTERNS)
def test_each_format_has_values(grammars, tokenizer, name):
    constraint = grammars.json_schema({"type": "string", "format": name}, "p")
    assert finished_walks(constraint, tokenizer, 2, favoured=b'".@<>:/ ')


# Python's `re` has look-ahead, but no Unicode properties.
@pytest.mark.parametrize("pattern", [p for p in formats.WITHOUT_LOOK_AHEAD if r"\p" not in p])
def test_the_look_aheads_of_generators_hold(grammars, tokenizer, pattern):
    constraint = grammars.json_schema({"type": "string", "pattern": pattern}, "p")
    for text in finished_walks(constraint, tokenizer, 30, favoured=b'".@YMDTHS'):
        assert re.search(pattern, json.loads(text))
