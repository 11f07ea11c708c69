import json
import random

import pytest

from logitd._grammar.gbnf import lexemes
from logitd._grammar.gbnf.writer import to_lark
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._protocol.errors import RequestError
from tests.grammar.walks import accepts, allowed, can_produce, check_retreats, random_walk
from tests.support.tiny import EOS

LONGEST = 5
# The tiny vocabulary has tokens of several of the first letters. The last two share a first byte.
ALPHABETS = ["the", "er", "téè"]
JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9]{1,2})? ws
ws     ::= ([ \t\n] ws)?
"""


def as_lark(text, tokenizer):
    return to_lark(text, GrammarVocabulary(tokenizer, tokenizer.size)).splitlines()


def joined(left, right):
    return {a + b for a in left for b in right if len(a) + len(b) <= LONGEST}


def random_expression(rng, alphabet, names, depth):
    """GBNF text, and a function from each rule's short sentences to the expression's."""
    kind = rng.choice(["text", "text", "class", "rule"] + ["sequence", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices(alphabet, k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
        return f'"{text}"', lambda known: {text}
    if kind == "class":
        letters = rng.sample(alphabet, rng.randint(1, 2))
        return f"[{''.join(letters)}]", lambda known: set(letters)
    if kind == "rule":
        name = rng.choice(names)
        return name, lambda known: known[name]
    first, left = random_expression(rng, alphabet, names, depth - 1)
    if kind == "repeat":
        counts = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3)}
        suffix, (least, most) = rng.choice([*counts.items(), ("{2,}", (2, 9))])

        def repeated(known):
            item, powers = left(known), [{""}]
            for _ in range(most):
                powers.append(joined(powers[-1], item))
            return set().union(*powers[least:])

        return f"({first}){suffix}", repeated
    second, right = random_expression(rng, alphabet, names, depth - 1)
    if kind == "choice":
        return f"({first} | {second})", lambda known: left(known) | right(known)
    return f"{first} {second}", lambda known: joined(left(known), right(known))


def random_grammar(seed):
    """GBNF text and, by brute force, all its sentences of up to LONGEST characters."""
    rng = random.Random(seed)
    alphabet, names = rng.choice(ALPHABETS), ["root", "a", "b"][: rng.randint(1, 3)]
    rules = {
        name: [random_expression(rng, alphabet, names, 2) for _ in range(rng.randint(1, 3))]
        for name in names
    }
    if seed % 2:  # Recursion that no rewriting turns into a loop.
        before, left = random_expression(rng, alphabet, names, 1)
        after, right = random_expression(rng, alphabet, names, 1)
        nested = lambda known: joined(joined(left(known), known["root"]), right(known))  # noqa: E731
        rules["root"].append((f"{before} root {after}", nested))
    known, previous = {name: set() for name in names}, None
    while known != previous:
        previous = known
        known = {name: set().union(*(f(previous) for _, f in rules[name])) for name in names}
    lines = (f"{name} ::= {' | '.join(text for text, _ in rules[name])}" for name in names)
    return "\n".join(lines), known["root"]


def short_outputs(constraint, tokenizer):
    """Every text of up to LONGEST characters that the masks let out."""
    outputs, pending, seen = set(), [(constraint, b"")], set()
    for state, data in pending:
        tokens = allowed(state, tokenizer)
        assert tokens, f"nothing may follow {data}"
        for token in tokens:
            longer = data + tokenizer.token_bytes[token]
            if token == EOS:
                outputs.add(data.decode())
            elif len(longer.decode(errors="replace")) <= LONGEST and longer not in seen:
                seen.add(longer)
                pending.append((child := state.copy(), longer))
                child.advance(token)
    return outputs


@pytest.mark.parametrize(
    "block", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))]
)
def test_random_grammars_let_out_exactly_their_language(grammars, tokenizer, block):
    compared = 0
    for seed in range(50 * block, 50 * (block + 1)):
        text, sentences = random_grammar(seed)
        try:
            constraint, refusal = grammars.grammar(text, "grammar"), ""
        except RequestError as error:
            refusal = error.message
        if refusal:
            assert "matches no text" in refusal, text
            assert not sentences, text
        else:
            assert short_outputs(constraint, tokenizer) == sentences, text
            compared += 1
    assert compared > 40


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab", "abbbc"]),
        ('root ::= w "a" "!"\nw ::= [a-z]+', ["bba!", "aa!"], ["a!", "bb!"]),
        ('root ::= ("a" | "ab") "bc" | "(" root ")"', ["(abc)", "((abbc))"], ["(abc"]),
        ('root ::= [a-z]+ "a!" | "(" root ")"', ["(bba!)"], ["(bb!)"]),
        ('root ::= root "+" n | n\nn ::= [0-9]+', ["1+22+3"], ["1+", "+1"]),
        (r'root ::= "\x41\u00e9\U0001F642\n\"\\/" [\]\-^]', ['Aé🙂\n"\\/-'], ['Aé🙂\n"\\/a']),
        ("root ::= [^a-c] [+-] .", ["東-\n", "d+é"], ["b+x", "d,x"]),
        (
            '# note\r\nroot ::= "#" # note\r\n  | a-b\r\na-b ::=\r\n  "x"{ 2, 3 }',
            ["#", "xxx"],
            ["x"],
        ),
        ('\ufeffroot ::= "a"{0} "b"{,2} |', ["", "bb"], ["a", "bbb"]),
        ('root ::= [ab] ("," root | ";")?', ["a", "a,b;", "b,a,a"], ["a,", "a;b"]),
        ('root ::= "a" | "b" endless\nendless ::= "c" endless', ["a"], ["b", "bc"]),
    ],
)
def test_sentences(grammars, tokenizer, text, inside, outside):
    constraint = grammars.grammar(text, "grammar")
    assert [s for s in inside + outside if can_produce(constraint, tokenizer, s)] == inside


def token_paths(constraint, tokenizer):
    """Every sequence of tokens that the masks let out."""
    for token in allowed(constraint, tokenizer):
        if token == EOS:
            yield ()
        else:
            child = constraint.copy()
            child.advance(token)
            yield from ((token, *rest) for rest in token_paths(child, tokenizer))


def test_a_token_term_is_that_token_and_no_other_spelling(grammars, tokenizer):
    the, x, y = map(tokenizer.token_bytes.index, (b"the", b"x", b"y"))
    start = tokenizer.token_id("<|im_start|>")
    text = f'root ::= <[{the}]> "x" (<|im_start|> | "y" <[{the}]>{{1,2}})'
    paths = set(token_paths(grammars.grammar(text, "grammar"), tokenizer))
    assert paths == {(the, x, start), (the, x, y, the), (the, x, y, the, the)}


def test_a_negated_token_is_any_other_that_does_not_end_the_text(grammars, tokenizer):
    the, x, y = map(tokenizer.token_bytes.index, (b"the", b"x", b"y"))
    # `the` fits both of the last two branches, and llama.cpp follows both.
    text = f'root ::= "x" (!<|im_start|> "x" | <[{the}]> "y")'
    others = set(range(tokenizer.size)) - {EOS, tokenizer.token_id("<|im_start|>")}
    others.remove(tokenizer.token_bytes.index(b"\xff"))  # No UTF-8 text holds it.
    paths = set(token_paths(grammars.grammar(text, "grammar"), tokenizer))
    assert paths == {(x, token, x) for token in others} | {(x, the, y)}


@pytest.mark.parametrize("seed", range(4))
def test_token_terms_can_be_taken_back(grammars, tokenizer, seed):
    the = tokenizer.token_bytes.index(b"the")
    text = f'root ::= ([0-9]+ <[{the}]> "!" <|im_start|> !<[{the}]>{{0,2}} <[{the}]>)+'
    check_retreats(grammars.grammar(text, "grammar"), tokenizer, seed, 80)


def test_json_grammar_writes_json(grammars, tokenizer):
    constraint = grammars.grammar(JSON, "grammar")
    outputs = [random_walk(constraint, tokenizer, seed) for seed in range(40)]
    assert len([json.loads(text) for text in outputs if text]) > 30
    assert accepts(constraint, tokenizer, json.dumps({"a": [1.5, {"b": "é\n"}, None]}, indent=2))


def test_strings_are_left_to_the_lexer(tokenizer):
    # Repetition is the lexer's in `string`, and the parser's only in `object` and `array`.
    lines = as_lark(JSON, tokenizer)
    assert sum(line.startswith("r") and line.endswith("{0,}") for line in lines) == 2


def test_a_grammar_too_tangled_to_analyse_keeps_its_language(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(lexemes, "_BUDGET", 20_000)
    text = 'root ::= "(" root ")" | "[" [ab]* "a" ' + "[ab] " * 20 + '"]" | [x]+ "xy"'
    assert not any(line[0] == "T" and "{0,}" in line for line in as_lark(text, tokenizer))
    constraint = grammars.grammar(text, "grammar")
    assert can_produce(constraint, tokenizer, "([ba" + "b" * 20 + "])")
    assert can_produce(constraint, tokenizer, "(xxxy)")
    assert not can_produce(constraint, tokenizer, "([bb" + "b" * 20 + "])")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start ::= "a"', "needs a rule named `root`"),
        ('root ::= "a"\n  missing', "line 2, column 3 of the GBNF: rule 'missing' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= "a', 'before the closing "'),
        ("root ::= [a-", "before the closing ]"),
        ("root ::= [z-a]", "ends before it starts"),
        ('root ::= "a"{3,2}', "ends before it starts"),
        ('root ::= "a"{}', "expected a repetition"),
        ('root ::= ("a"', "expected ')'"),
        ('root ::= "a")', "unexpected ')'"),
        (r"root ::= [\d]", r"unknown escape \d"),
        (r'root ::= "\U00110000"', "not a character"),
        ("root ::= <think>", "<think> is not one token of this model"),
        ("root ::= !<[99999]>", "<[99999]> is not one token"),
        ("root ::= <[x]>", "expected a token"),
        ('root ::= !"a"', "expected a token"),
        ('root ::= "a" <|im_end|>', "is an end-of-sequence token"),
        ('root ::= "a" root', "matches no text"),
        ("root ::= " + "(" * 5000, "nested more than"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_cause(grammars, text, message):
    with pytest.raises(RequestError) as caught:
        grammars.grammar(text, "grammar")
    assert message in caught.value.message
    assert (caught.value.status, caught.value.param) == (400, "grammar")
