"""The members that an object may have, from all the keywords that bear on its names."""

from functools import reduce
from itertools import combinations
from typing import NamedTuple

from logitd._grammar.errors import GrammarError, TooLargeError
from logitd._grammar.schema.reader import Reader
from logitd._grammar.schema.scalars.strings import Keys
from logitd._grammar.schema.shapes import ANY, Count, Object, Schema, String, both
from logitd._grammar.schema.unions import shapes_of


class Members(NamedTuple):
    listed: dict[str, Schema]
    required: frozenset[str]
    others: list[tuple[Keys | String, Schema]]
    """Keys that are not listed, with their values."""
    size: Count


def members_of(shape: Object, reader: Reader) -> Members:
    kinds = [each for each in shapes_of(shape.names, reader) if isinstance(each, String)]
    names = shape.listed
    if String() not in kinds:
        names = list(dict.fromkeys(names + [n for kind in kinds for n in kind.options or ()]))
    listed = {
        name: reader.property(shape, name) if _is_allowed(name, kinds, reader) else reader.never
        for name in names
    }
    patterns = list(dict.fromkeys(pattern for part in shape.parts for pattern in part.patterns))
    try:
        others = _others(shape, names, patterns, reader)
    except TooLargeError:
        raise
    except GrammarError as error:
        reader.give_up("patternProperties", str(error))
        others = [(Keys(None, tuple(names)), ANY)]

    open_kinds = [kind for kind in kinds if kind.options is None]
    if others and String() not in kinds:
        if not open_kinds or not (names or patterns):
            others = [(kind, others[0][1]) for kind in open_kinds]
        else:
            reader.give_up("propertyNames", "is not supported beside other rules for names")
    size = shape.size
    if others and size.least > len(listed) + 1:
        reason = "may exceed the listed names by one at most, as other names could repeat"
        reader.give_up("minProperties", reason)
        size = Count(len(listed) + 1, size.most)
    return Members(listed, frozenset(shape.required), others, size)


def _is_allowed(name: str, kinds: list[String], reader: Reader) -> bool:
    reader.effort.spend(sum(len(kind.options or ()) for kind in kinds) // 64)
    return any(
        (kind.options is None or name in kind.options) and reader.strings.fits(kind, name)
        for kind in kinds
    )


def _others(
    shape: Object, names: list[str], patterns: list[str], reader: Reader
) -> list[tuple[Keys | String, Schema]]:
    texts = reader.strings
    matching = {pattern: texts.json_keys(Keys(pattern)) for pattern in patterns}
    for first, second in combinations(patterns, 2):
        if not texts.probe(f"{matching[first]} & {matching[second]}").empty:
            raise GrammarError(f"has patterns that overlap: {first[:100]!r} and {second[:100]!r}")

    ways = []
    for pattern in patterns:
        taken = tuple(name for name in names if texts.is_found(pattern, name))
        values = [part.patterns.get(pattern, part.additional) for part in shape.parts]
        ways.append((Keys(pattern, taken), values))
    rest = Keys(None, tuple(names), tuple(patterns))
    ways.append((rest, [part.additional for part in shape.parts]))
    return [
        (String() if keys == Keys(None) else keys, reduce(both, values, ANY))
        for keys, values in ways
        # Where no key is left, a comma must not be offered.
        if reader.never not in values
        and not (patterns and texts.probe(texts.json_keys(keys)).empty)
    ]
