"""Writes and checks llguidance's dialect of Lark."""

import json
import re

from logitd._steering.grammar import schema
from logitd._steering.grammar.errors import GrammarError

# Each can add a level to llguidance's recursion, at a few kilobytes of stack.
MAX_RULES_AND_GROUPS = 20_000

# Strings, patterns and comments are matched so that nothing is looked for inside them.
_TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\]|\\.)*+/?|<[^<>\s]++>'
    r"|(?P<json>%json\s*)|\b(?P<option>temperature|max_tokens|stop)\s*=|(?P<level>[:(\[])"
)
_INSTEAD = {
    "temperature": "the request's `temperature`",
    "max_tokens": "a bounded repetition such as {0,100}",
    "stop": "`suffix=` or `lazy`",
}


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def character(code: int) -> str:
    """One character, as it is written anywhere in a /pattern/."""
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def pattern(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise GrammarError("the pattern ends in a backslash that escapes nothing.")
    # \d and \w are ASCII, as in JSON Schema: nobody who writes \d wants Thai digits.
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def too_many_rules() -> GrammarError:
    return GrammarError(f"it has more than {MAX_RULES_AND_GROUPS:,} rules and groups.")


def checked(source: str) -> str:
    """A user's grammar, with its inline schemas as strict as any other."""
    parts, copied, at, levels = [], 0, 0, 0
    while token := _TOKEN.search(source, at):
        at = token.end()
        levels += bool(token["level"])
        if levels > MAX_RULES_AND_GROUPS:
            raise too_many_rules()
        if option := token["option"]:
            raise GrammarError(f"the option `{option}=` is not supported. Use {_INSTEAD[option]}.")
        if token["json"]:
            try:
                inline, end = json.JSONDecoder().raw_decode(source, at)
            except ValueError as error:
                raise GrammarError(f"`%json` is not followed by JSON ({error}).") from None
            # The same number of lines, so that errors point at the right one.
            lines = "\n" * source.count("\n", at, end)
            parts += [source[copied:at], lines, schema.serialise(inline)]
            copied = at = end
    return "".join(parts) + source[copied:]
