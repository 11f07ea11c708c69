"""Checks a user's Lark, and takes its `%json` schemas out to be translated like any other."""

import json

from logitd._grammar import lark, schema
from logitd._grammar.errors import GrammarError, TooLargeError

# llguidance numbers symbols in 16 bits, and takes seconds to find that they do not fit.
_MOST_ITEMS = 2 * 2**16
_INSTEAD = {
    "temperature": "the request's `temperature`",
    "max_tokens": "a bounded repetition such as {0,100}",
    "stop": "`suffix=` or `lazy`",
}


def with_inline_schemas(source: str) -> tuple[str, dict[str, str]]:
    """Replaces each `%json` schema by a reference. Returns that grammar, and the schemas'."""
    parts, copied, at, levels = [], 0, 0, 0
    names: dict[str, str] = {}
    while token := lark.TOKEN.search(source, at):
        at = token.end()
        levels += bool(token["level"])
        if levels > lark.MAX_RULES_AND_GROUPS:
            raise lark.too_many_rules()
        if option := token["option"]:
            raise GrammarError(f"the option `{option}=` is not supported. Use {_INSTEAD[option]}.")
        if token["json"]:
            try:
                _, end = json.JSONDecoder().raw_decode(source, at)
            except ValueError as error:
                raise GrammarError(f"`%json` is not followed by JSON ({error}).") from None
            name = names.setdefault(source[at:end], f"json-{len(names)}")
            # The same number of lines, so that errors point at the right one.
            lines = "\n" * source.count("\n", token.start(), end)
            reference = f"%lark {{ start: @{name}{lines}}}" if lines else f"@{name} "
            parts += [source[copied : token.start()], reference]
            copied = at = end
    answer = "".join(parts) + source[copied:]
    if lark.items(answer) > _MOST_ITEMS:
        raise TooLargeError("its rules have too many parts. Put long lists of words in terminals.")
    grammars = dict(zip(names.values(), schema.to_lark(*names), strict=True))
    return answer, grammars
