"""The limit on a grammar's work is a count."""

import pytest

from logitd._grammar import metered
from logitd._protocol.errors import RequestError
from tests.grammar.test_gbnf import JSON
from tests.grammar.walks import accepts, allowed

AMBIGUOUS = 'root ::= s\ns ::= s s | "a"'


def letters_taken(constraint, tokenizer, most):
    token = tokenizer.token_bytes.index(b"a")
    for count in range(most):
        try:
            assert token in allowed(constraint, tokenizer)
            constraint.advance(token)
        except RequestError as error:
            return count, error.message
    return most, None


@pytest.mark.parametrize("text", [AMBIGUOUS, 'start: s "!"\ns: s s s | s s | /[a-z ]/'])
def test_an_ambiguous_grammar_always_stops_at_the_same_token(
    grammars, tokenizer, monkeypatch, text
):
    monkeypatch.setattr(metered, "LEVELS", (*metered.LEVELS[:2], metered.ParserLimits(160, 20_000)))
    outcomes = {letters_taken(grammars.grammar(text, "p"), tokenizer, 400) for _ in range(3)}
    ((count, message),) = outcomes
    assert 10 < count < 400
    assert "too many ways to read" in message


def test_branches_share_their_requests_count(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(metered, "MAX_COSTLY_TOKENS", 50)
    request = grammars.grammar(AMBIGUOUS, "p")
    errors = [letters_taken(request.copy(), tokenizer, 80)[1] for _ in range(6)]
    assert errors[0] is None
    assert "too many ways to read" in errors[-1]
    assert letters_taken(grammars.grammar(AMBIGUOUS, "p"), tokenizer, 80) == (80, None)


def test_a_branch_keeps_its_text_under_wider_limits(grammars, tokenizer):
    constraint = grammars.grammar('start: "(" s ")"\ns: "a" s | "a" | "[" s "]"', "p")
    text = "([" + "a" * 300
    assert accepts(constraint, tokenizer, text + "])")
    assert not accepts(constraint, tokenizer, text + ")")


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (JSON, '{"a": [' + '{"b": [1, "c"]}, ' * 200 + "[" * 200 + "]" * 201 + "}"),
        ('root ::= item ("," root)?\nitem ::= "a" | "(" root ")"', "(a)," * 1000 + "a"),
        ('root ::= ("(" root ")" | "a"){0,900}', "(a)" * 800),
        ('start: start "+" t | t\nt: /[a-z]/ | "(" start ")"', "(a+b)+" * 500 + "c"),
        ("start: " + " | ".join(f'"<" "{n}>" start?' for n in range(300)), "<7>" * 20),
    ],
    ids=["json", "list", "counted", "left", "wide"],
)
def test_ordinary_grammars_spend_none_of_it(grammars, tokenizer, monkeypatch, grammar, text):
    monkeypatch.setattr(metered, "MAX_COSTLY_TOKENS", 0)
    assert accepts(grammars.grammar(grammar, "p"), tokenizer, text)
