import json
import random
import re
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits

from logitd._grammar import builder
from logitd._grammar.compiler import Grammars
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import Limits
from logitd._text.chat.forms import ReplyForm, Thinking
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.grammar.walks import (
    accepts,
    allowed,
    can_produce,
    check_retreats,
    random_walk,
    spelled,
)
from tests.support.sentencepiece import write_sentencepiece_tokenizer
from tests.support.tiny import EOS, write_byte_level_tokenizer

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 18, "maximum": 99, "multipleOf": 7},
        "tags": {"type": "array", "items": {"enum": ["light", "sea"]}, "maxItems": 3},
        "boat": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/boat"}]},
    },
    "required": ["name", "age", "tags", "boat"],
    "additionalProperties": False,
    "$defs": {"boat": {"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}},
}


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        True,
        {"type": "object", "required": ["a"]},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"properties": {"const": {"type": "array", "uniqueItems": False}}, "required": ["const"]},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {
            "type": "array",
            "prefixItems": [{"const": "<|im_end|>"}, {"const": "é🙂"}],
            "minItems": 2,
        },
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
        {"type": "array", "minItems": 2, "x-guidance": {"item_separator": ";"}},
    ],
)
def test_every_finished_walk_obeys_the_schema(grammars, tokenizer, schema):
    constraint = grammars.json_schema(schema, "json_schema")
    outputs = [text for seed in range(20) if (text := random_walk(constraint, tokenizer, seed))]
    assert len(outputs) >= 10
    for text in outputs:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "layout", [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]
)
def test_usual_layouts_are_allowed(grammars, tokenizer, layout):
    person = {"name": "Ann", "age": 21, "tags": ["sea", "sea"], "boat": "AB-1"}
    constraint = grammars.json_schema(json.dumps(PERSON), "json_schema")
    assert can_produce(constraint, tokenizer, json.dumps(person, **layout))


@pytest.mark.parametrize("space", [" ", "\n", "\t"])
def test_whitespace_is_bounded(grammars, tokenizer, space):
    inline = 'start: %json {"type": "object", "x-guidance": {"whitespace_pattern": "\\\\s+"}}'
    for constraint in grammars.json_object("response_format"), grammars.grammar(inline, "grammar"):
        assert accepts(constraint, tokenizer, "{\n}")
        assert not accepts(constraint, tokenizer, "{\n" + space * 21 + "}")


@pytest.mark.parametrize(
    "pattern", [r"\d{2,4}-\w+", r"^(yes|no)$", r"a/b\.[^a-z]", r"(?i)straße", "é|\n", ""]
)
def test_every_finished_walk_matches_the_pattern(grammars, tokenizer, pattern):
    constraint = grammars.regex(pattern, "regex")
    for seed in range(20):
        assert re.fullmatch(pattern, random_walk(constraint, tokenizer, seed, limit=2000))


def test_a_choice_is_exactly_one_of_its_options(grammars, tokenizer):
    options = ["bill", "billing", "", "a.*", '"\\\n\x7f\0', "東京🙂"]
    constraint = grammars.choice(options, "choice")
    assert all(can_produce(constraint, tokenizer, option) for option in options)
    assert {random_walk(constraint, tokenizer, seed) for seed in range(60)} <= set(options)


def test_lark_with_a_special_token_and_an_inline_schema(grammars, tokenizer):
    text = 'start: <|im_start|> "stop=" %json {"enum": [1, 2]} // not %json\n'
    constraint = grammars.grammar(text, "grammar")
    outputs = {random_walk(constraint, tokenizer, seed) for seed in range(30)}
    assert {text.replace(" ", "") for text in outputs} == {f"<|im_start|>stop={n}" for n in (1, 2)}


@pytest.mark.parametrize("write", [write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def test_forced_text_takes_the_tokenizers_spelling(tmp_path, write):
    write(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    text = "The keeper counted the ships, 東京."
    constraint = Grammars(tokenizer, tokenizer.size, Limits()).choice([text], "choice")
    expected = tokenizer.encode_fragment(text).tolist()
    assert constraint.forced() == expected
    for token in expected:
        assert not constraint.exhausted
        assert allowed(constraint, tokenizer) == [token]
        constraint.advance(token)
    assert constraint.exhausted


def test_a_wildcard_token_cannot_end_the_text_early(grammars, tokenizer):
    tokens = allowed(grammars.grammar('start: <[*]> "b"', "grammar"), tokenizer)
    assert (1 in tokens, EOS in tokens) == (True, False)


def test_lark_forces_text_too(grammars, tokenizer):
    constraint = grammars.grammar('start: "The keeper" " counted." /[xy]/', "grammar")
    assert constraint.forced() == tokenizer.encode_fragment("The keeper counted.").tolist()


def test_forced_text_that_names_a_special_token_is_spelled_out(grammars, tokenizer):
    forced = grammars.choice(["a<|im_end|>b"], "choice").forced()
    assert spelled(tokenizer, forced) == "a<|im_end|>b"
    assert tokenizer.special_ids.isdisjoint(forced)


def test_another_spelling_may_be_appended_though_it_is_masked(grammars, tokenizer):
    constraint = grammars.choice(["the keeper"], "choice")
    letter = tokenizer.token_bytes.index(b"t")
    assert letter not in allowed(constraint, tokenizer)
    assert constraint.allows(letter)
    constraint.advance(letter)
    assert spelled(tokenizer, constraint.forced()) == "he keeper"


def test_allowed_logprobs_are_untouched_and_ids_without_text_are_masked(tokenizer):
    grammars = Grammars(tokenizer, tokenizer.size + 70, Limits())
    original = np.random.default_rng(0).standard_normal(tokenizer.size + 70, np.float32)
    row = original.copy()
    grammars.regex("[a-z]+", "regex").apply(row)
    words = [t for t, data in enumerate(tokenizer.token_bytes) if re.fullmatch(b"[a-z]+", data)]
    assert np.flatnonzero(np.isfinite(row)).tolist() == words
    assert np.array_equal(row[words], original[words])


@pytest.mark.parametrize("seed", range(8))
def test_retreating_gives_the_state_of_a_fresh_walk(grammars, tokenizer, seed):
    start = [
        grammars.json_schema(PERSON, "p"),
        grammars.regex("(ab|[a-e]x){1,3}", "p"),
        grammars.grammar('start: ("the keeper" | "sea" <|im_start|> /[a-c]+/ "."){2}', "p"),
    ][seed % 3]
    check_retreats(start, tokenizer, seed, 150)


def test_a_grammar_whose_lexer_ran_out_of_room_is_compiled_again(tokenizer, monkeypatch):
    monkeypatch.setattr(builder, "_limits", lambda *_: LLParserLimits(max_lexer_states=2000))
    grammars, rng = Grammars(tokenizer, tokenizer.size, Limits()), random.Random(0)
    letters = [tokenizer.token_bytes.index(letter) for letter in (b"a", b"b")]

    def write(count):
        constraint = grammars.regex("[ab]*a[ab]{24}c", "regex")
        for token in rng.choices(letters, k=count):
            assert token in allowed(constraint, tokenizer)
            constraint.advance(token)

    with pytest.raises(RequestError, match="too many states"):
        write(5000)
    write(30)


def test_a_cached_grammar_starts_afresh(grammars, tokenizer):
    first = grammars.regex("a[bc]", "regex")
    first.advance(first.forced()[0] if first.forced() else allowed(first, tokenizer)[0])
    assert can_produce(grammars.regex("a[bc]", "regex"), tokenizer, "ab")


LENIENT = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "`uniqueItems`"),
        ("json_schema", LENIENT, "`uniqueItems`"),
        ("grammar", f"start: %json {json.dumps(LENIENT)}", "`uniqueItems`"),
        ("json_schema", {"oneOf": [{}, {}], "x-guidance": {"coerce_one_of": True}}, "`oneOf`"),
        ("json_schema", {"type": "string", "format": "shoe"}, "format: shoe"),
        ("json_schema", {"type": "string", "pattern": "("}, "pattern"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"type": "object", "minProperties": 2}, "`minProperties`"),
        ("json_schema", False, "allows no value"),
        ("json_schema", "{", "does not hold JSON"),
        ("json_schema", {"const": float("nan")}, "not plain JSON"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "a\\", "backslash"),
        ("regex", r"[^\s\S]", "allows no text"),
        ("regex", "\ud800", "surrogate"),
        ("regex", "x{50000}", "forces more than"),
        ("regex", "((x{1000}y){1000}){1000}", "more than 1,000,000 characters"),
        ("json_schema", {"pattern": "(x{9999}){9999}"}, "more than 1,000,000 characters"),
        ("grammar", 'root ::= a{9999}\na ::= "x"{9999}', "more than 1,000,000 characters"),
        ("grammar", 'start: %json {\n"type": "null"\n} a\na: missing', "4(4)"),
        ("regex", "x" * (1 << 20) + "x", "--max-grammar-size"),
        ("choice", [], "no choice"),
        ("grammar", "start: missing", 'unknown name: "missing"'),
        ("grammar", "start: a\na[temperature=2]: /a+/", "`temperature=`"),
        ("grammar", "start: a\na[max_tokens=2]: /a+/", "`max_tokens=`"),
        ("grammar", "", "start"),
        ("grammar", "start: " + '"a" "b" | ' * 30_000 + '"c"', "too many parts"),
        ("grammar", 'start: "a" <|im_end|> "b"', "names an end-of-sequence token"),
        ("grammar", "start: " + '("a")' * 20_000, "20,000 rules and groups"),
        ("grammar", 'root ::= "a"' + "?" * 20_000, "20,000 rules and groups"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_by_name(grammars, kind, source, message):
    with pytest.raises(RequestError) as caught:
        getattr(grammars, kind)(source, "field")
    assert message in caught.value.message
    assert len(caught.value.message) < 1000
    assert (caught.value.status, caught.value.param) == (400, "field")


def test_a_failure_midway_is_an_error_and_not_a_stop(grammars, tokenizer):
    # After two characters, llguidance finds more ways to go on than it will hold.
    rules = "".join(f'r{number}: "<" r0? "{number}"\n' for number in range(2100))
    ways = " | ".join(f"r{number}" for number in range(2100))
    constraint = grammars.grammar(f"start: /[a-z]/ /[-+]/ ({ways})\n{rules}", "grammar")

    def go_on():
        for byte in b"a", b"+":
            constraint.advance(tokenizer.token_bytes.index(byte))
        allowed(constraint, tokenizer)

    with pytest.raises(RequestError, match="too many ways"):
        go_on()


@pytest.mark.parametrize("thinking", [Thinking.OVER, Thinking.POSSIBLE])
@pytest.mark.parametrize("before", ["", "/[xy]/ <|im_start|>"])
def test_a_greedy_terminal_that_forces_text_without_end_is_stopped(
    grammars, tokenizer, before, thinking
):
    text = f'%llguidance {{"no_forcing": false}}\nstart: {before} /(ab)+/ "ab"'

    def walk():
        constraint = grammars.grammar(text, "grammar", ReplyForm(thinking))
        constraint.advance(tokenizer.token_bytes.index(b"x"))
        constraint.forced()

    with pytest.raises(RequestError, match="forces more than"):
        walk()


LONG_CHAINS = """
import sys
from logitd._protocol.limits import Limits
from logitd._grammar.compiler import Grammars
from logitd._text.tokenizer.tokenizer import Tokenizer

tokenizer = Tokenizer.load(sys.argv[1])
grammars = Grammars(tokenizer, tokenizer.size, Limits())
links = range(15_000)
lark = "start: a0\\na15000: /a/\\n" + "".join(f"a{i}: a{i + 1}\\n" for i in links)
gbnf = "root ::= a0 a15000 ::= [a] " + "".join(f"a{i} ::= a{i + 1} " for i in links)
definitions = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in links} | {"a15000": {}}
print(grammars.grammar(lark, "field").forced() == grammars.grammar(gbnf, "field").forced() != [])
print(grammars.json_schema({"$ref": "#/$defs/a0", "$defs": definitions}, "field").complete)
"""


@pytest.mark.slow
def test_long_chains_of_references_do_not_overflow_the_stack(tiny_model):
    result = subprocess.run([sys.executable, "-c", LONG_CHAINS, tiny_model], capture_output=True)
    assert (result.returncode, result.stdout.split()) == (0, [b"True", b"False"]), result.stderr
