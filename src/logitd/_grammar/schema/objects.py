"""The rules for what lies between an object's braces."""

from typing import NamedTuple

from logitd._grammar.schema.rules import Rules
from logitd._grammar.schema.shapes import Count

FREE_TO_MOVE = 64
"""A rule's parameter has this many bits to say which properties have come."""


class Member(NamedTuple):
    text: str
    """Its key, a colon and its value, in Lark."""
    required: bool


def in_order(
    rules: Rules,
    comma: str,
    members: list[Member],
    other: str | None,
    size: Count,
    started: bool = False,
) -> str:
    """The members as they are listed, then any others. If `started`, a comma comes first."""
    # A state is a place in the list, and a count of members that stops where it ceases to matter.
    enough = max(size.least, 1) if size.most is None else size.most + 1
    states = [(0, int(started))]
    names = {states[0]: rules.reserve()}

    def state(place: int, count: int) -> str:
        key = place, min(count, enough)
        if key not in names:
            names[key] = rules.reserve()
            states.append(key)
        return names[key]

    required_from = [0] * (len(members) + 1)
    for place in reversed(range(len(members))):
        required_from[place] = required_from[place + 1] + members[place].required

    def can_finish(place: int, count: int) -> bool:
        fewest = max(count + required_from[place], size.least)
        return size.allows(fewest) and fewest <= count + len(members) - place + bool(other)

    for place, count in states:
        lead, ways = comma if count else "", []
        if place == len(members):
            ways = _ending(comma, lead, other, size, count)
        elif members[place].required:
            end = next((n for n in range(place, len(members)) if not members[n].required), None)
            run = [member.text for member in members[place:end]]
            ways.append(
                f"{lead} {f' {comma} '.join(run)} {state(place + len(run), count + len(run))}"
            )
        else:
            if can_finish(place + 1, count + 1):
                ways.append(f"{lead} {members[place].text} {state(place + 1, count + 1)}")
            if can_finish(place + 1, count):
                ways.append(state(place + 1, count))
        rules.define(names[place, count], ways)
    return names[states[0]]


def _ending(comma: str, lead: str, other: str | None, size: Count, count: int) -> list[str]:
    ways = ['""'] if count >= size.least else []
    if other and size.most != count:
        more = None if size.most is None else size.most - count - 1
        ways.append(f"{lead} {other} {Rules.repeated(f'{comma} {other}', 0, more)}")
    return ways


def in_any_order(rules: Rules, comma: str, members: list[Member], other: str | None) -> str:
    """Each member at most once. Those past the first 64 come after them, as they are listed."""
    free = sorted(members[:FREE_TO_MOVE], key=lambda member: not member.required)
    required = sum(member.required for member in free)
    fixed = members[FREE_TO_MOVE:]
    rest = rules.reserve()

    first = [f"{member.text} {rest}::{1 << bit:#x}" for bit, member in enumerate(free)]
    later = [
        f"{comma} {member.text} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(free)
    ]
    if other:
        first.append(f"{other} {rest}::0x0")
        later.append(f"{comma} {other} {rest}::_")
    end = in_order(rules, comma, fixed, None, Count(), started=True) if fixed else '""'
    later.append(f"{end} %if is_ones([0:{required}])" if required else end)
    if not required:
        first.append(in_order(rules, comma, fixed, None, Count()))
    rules.define(f"{rest}::_", later)
    return rules.rule(first)
