"""JSON Schema, translated to Lark.

`reader` normalises a schema into a union of `shapes`, and `writer` gives each shape its rules.
llguidance's own translation cannot bound a number's digits or let properties change places, so
it is handed only single strings and multiples. `notated` writes the same shapes for a call whose
arguments are not JSON.
"""

from logitd._grammar.schema.document import dumps, for_arguments
from logitd._grammar.schema.notated import Arguments
from logitd._grammar.schema.writer import AS_IN_TEMPLATES, Values, Writer, check_ways, to_lark

__all__ = [
    "AS_IN_TEMPLATES",
    "Arguments",
    "Values",
    "Writer",
    "check_ways",
    "dumps",
    "for_arguments",
    "to_lark",
]
