"""Turns a call's arguments from a model's notation into JSON as they arrive, and back."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from logitd._text.chat.forms import BRACKETS, PYTHON_WORDS, SCALARS, ArgumentTypes, Notation, Quote
from logitd._text.chat.scanner import Scanner

Step = Callable[[Scanner], "Step | None"]
"""Consumes what it can, and returns the next step, or None to wait.

A step holds the steps that follow it and never changes, so nesting needs no stack, and forks can
share it. The text is taken to be well formed, because the grammar enforces that.
"""

_JSON_STRUCTURE = re.compile(rb'[][{}"]')
_STRING_STRUCTURE = re.compile(rb'\\.?|"', re.DOTALL)
_SCALAR = re.compile(rb"[\w.+-]*")
_JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}


def done(_: Scanner) -> None:
    """The step after the last."""


def read_arguments(notation: Notation | None, types: ArgumentTypes) -> Step:
    return partial(_object, notation, types, done) if notation else partial(_json, 0, False)


def type_of(text: str, types: frozenset[str]) -> str:
    """Which of `types` an unmarked value is read as. It is a string if it looks like no other."""
    others = [name for name, bracket in BRACKETS.items() if text.startswith(bracket)]
    others += [name for name, pattern in SCALARS.items() if re.fullmatch(pattern, text)]
    return next((name for name in others if name in types), "string")


def _json(depth: int, in_string: bool, scanner: Scanner) -> Step | None:
    at, end = 0, scanner.whole(len(scanner.buffer))
    while mark := (_STRING_STRUCTURE if in_string else _JSON_STRUCTURE).search(
        scanner.buffer, at, end
    ):
        at = mark.end()
        if mark[0] == b"\\" and not scanner.finished:
            end = mark.start()  # Wait for the character that it escapes.
        elif mark[0] == b'"':
            in_string = not in_string
        elif not in_string:
            depth += 1 if mark[0] in b"[{" else -1
            if depth == 0:
                scanner.take(at, "arguments")
                return done
    return partial(_json, depth, in_string) if scanner.take(end, "arguments") else None


def _translate(marker: str, text: str, then: Step, scanner: Scanner) -> Step | None:
    """Reads `marker` as the JSON `text`."""
    return None if scanner.skip(marker) is None else _write(text, then, scanner)


def _write(text: str, then: Step, scanner: Scanner) -> Step:
    if text:
        scanner.emit("arguments", text)
    return then


def _object(notation: Notation, types: ArgumentTypes, then: Step, scanner: Scanner) -> Step | None:
    def members(first: bool, scanner: Scanner) -> Step | None:
        if (found := scanner.skip(notation.closing, "" if first else notation.comma)) is None:
            return None
        if found == notation.closing:
            return _write("}", then, scanner)
        return partial(_key, notation, types, partial(members, False), "" if first else ", ")

    return _translate(notation.opening, "{", partial(members, True), scanner)


def _array(notation: Notation, then: Step, scanner: Scanner) -> Step | None:
    def items(first: bool, scanner: Scanner) -> Step | None:
        if (found := scanner.skip("]", "" if first else notation.comma)) is None:
            return None
        if found == "]":
            return _write("]", then, scanner)
        item = partial(_value, notation, partial(items, False))
        return _write("" if first else ", ", item, scanner)

    return _translate("[", "[", partial(items, True), scanner)


def _key(
    notation: Notation, types: ArgumentTypes, then: Step, comma: str, scanner: Scanner
) -> Step | None:
    quotes = {quote.opening: quote for quote in notation.keys}
    if (opening := scanner.skip(*sorted(quotes, key=len, reverse=True))) is None:
        return None
    quote, value = quotes[opening], partial(_value, notation, then)
    if not notation.value_end:
        return _write(f'{comma}"', partial(_string, quote, partial(_write, ": ", value)), scanner)

    def whole_name(scanner: Scanner) -> Step | None:
        if not (found := scanner.find([quote.closing])):
            return None
        name = scanner.take(found[0])
        scanner.skip(quote.closing)
        unmarked = partial(_unmarked_value, notation, types.of(name), then)
        return _write(f'{comma}"{_escaped(name)}": ', unmarked, scanner)

    return whole_name


def _value(notation: Notation, then: Step, scanner: Scanner) -> Step | None:
    if scanner.buffer.startswith((b"[", b"{")) or _scalar_length(scanner):
        return partial(_other_than_string, notation.inner, then)
    quotes = {quote.opening: quote for quote in notation.strings}
    if (opening := scanner.skip(*quotes)) is None:
        return None
    return _write('"', partial(_string, quotes[opening], then), scanner)


def _unmarked_value(
    notation: Notation, types: frozenset[str], then: Step, scanner: Scanner
) -> Step | None:
    end, length = notation.value_end.encode(), _scalar_length(scanner)
    rest = scanner.buffer[length : length + len(end)]
    if types != {"string"} and rest != end and end.startswith(rest):
        return None
    start = scanner.buffer[: length or 1].decode("latin-1")
    if (length and rest != end) or type_of(start, types) == "string":
        return _write('"', partial(_string, notation.strings[0], then), scanner)
    after = partial(_translate, notation.value_end, "", then)
    return partial(_other_than_string, notation.inner, after)


def _other_than_string(notation: Notation, then: Step, scanner: Scanner) -> Step | None:
    if scanner.buffer.startswith(b"{"):
        return partial(_object, notation, ArgumentTypes(), then)
    if scanner.buffer.startswith(b"["):
        return partial(_array, notation, then)
    if (length := _scalar_length(scanner)) == len(scanner.buffer):
        return None
    scanner.take(length, "arguments", lambda word: _JSON_WORDS.get(word, word))
    return then


def _scalar_length(scanner: Scanner) -> int:
    match = _SCALAR.match(scanner.buffer)
    return match.end() if match else 0


def _string(quote: Quote, then: Step, scanner: Scanner) -> Step | None:
    def escape(scanner: Scanner) -> Step | None:
        if not scanner.buffer:
            return None
        scanner.take(1, "arguments", lambda letter: letter if letter == "'" else f"\\{letter}")
        return partial(_string, quote, then)

    found = scanner.read_to([quote.closing, *"\\" * quote.escapes], "arguments", _escaped)
    if found is None:
        return None
    return _write('"', then, scanner) if found == quote.closing else escape


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def write_arguments(notation: Notation | None, arguments: Any) -> str:
    """Writes a call's arguments in a notation, for a template that writes no calls."""
    if notation is None:
        return json.dumps(arguments, ensure_ascii=False)
    members = (
        _quoted(notation.keys[0], key) + _written(notation, value)
        for key, value in arguments.items()
    )
    return notation.opening + notation.comma.join(members) + notation.closing


def _written(notation: Notation, value: Any) -> str:
    if isinstance(value, str):
        return _quoted(notation.strings[0], value)
    inner = notation.inner
    if isinstance(value, Mapping):
        text = write_arguments(inner, value)
    elif isinstance(value, list):
        text = f"[{inner.comma.join(_written(inner, item) for item in value)}]"
    else:
        text = repr(value)
    return text + notation.value_end


def _quoted(quote: Quote, text: str) -> str:
    return quote.opening + (_escaped(text) if quote.escapes else text) + quote.closing
