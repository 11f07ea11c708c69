"""Makes the branches of each `oneOf` exclude each other, so that it can be written as a union."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import combinations

from logitd._grammar.schema.reader import Option, Reader
from logitd._grammar.schema.scalars import numbers
from logitd._grammar.schema.shapes import (
    Array,
    Number,
    Object,
    Properties,
    Schema,
    Shape,
    String,
    Word,
    both,
    intersect,
)

_DEEPEST_PROOF = 4


def shapes_of(schema: Schema, reader: Reader) -> list[Shape]:
    options = reader.options(schema)
    shapes = [option.shape for option in options]
    for one, other in _rivals(options, reader):
        first, second = options[one].shape, options[other].shape
        if _is_empty(intersect(first, second), reader):
            continue
        guards = _guard(first, second, reader), _guard(second, first, reader)
        if None in guards:
            reader.give_up(
                "oneOf",
                "has branches that cannot be told apart by type, range, a constant or a required "
                "name. Use `anyOf` if a value may match several",
            )
            return [option.shape for option in options]
        for index, guard in zip((one, other), guards, strict=True):
            if isinstance(shape := shapes[index], Object) and guard:
                shapes[index] = shape & guard
    return shapes


def _rivals(options: list[Option], reader: Reader) -> Iterator[tuple[int, int]]:
    """Pairs that came through different branches of a `oneOf`, less those that plainly differ."""
    by_type = defaultdict(list)
    for index, option in enumerate(options):
        if option.branches:
            by_type[type(option.shape)].append(index)
    for indices in by_type.values():
        for group in _sorted_by_constants(indices, options, reader):
            for one, other in combinations(group, 2):
                reader.effort.spend(4)
                taken = dict(options[one].branches)
                if any(taken.get(union, n) != n for union, n in options[other].branches):
                    yield one, other


def _sorted_by_constants(
    indices: list[int], options: list[Option], reader: Reader
) -> list[list[int]]:
    """Spares a union of a thousand tagged branches from half a million comparisons."""
    shapes = [options[index].shape for index in indices]
    for name in shapes[0].required if isinstance(shapes[0], Object) else [None]:
        groups = defaultdict(list)
        for index, shape in zip(indices, shapes, strict=True):
            values = _constants([shape])
            if isinstance(shape, Object) and name in shape.required:
                values = _constants_of(reader.property(shape, name), reader)
            if values is None:
                break
            for value in values:
                groups[value].append(index)
        else:
            if len(groups) > 1:
                return list(groups.values())
    return [indices]


def _constants(shapes: list[Shape]) -> set[Hashable] | None:
    """None unless the shapes list all their values."""
    values: set[Hashable] = set()
    for shape in shapes:
        if isinstance(shape, String) and shape.options is not None:
            values.update(shape.options)
        elif isinstance(shape, Number) and shape.low[0] == shape.high[0]:
            values.add(shape.low[0])
        elif isinstance(shape, Word):
            values.add(shape)
        else:
            return None
    return values


def _constants_of(schema: Schema, reader: Reader) -> set[Hashable] | None:
    return _constants([option.shape for option in reader.options(schema)])


def _is_empty(shape: Shape | None, reader: Reader, depth: int = 0) -> bool:
    """True only if no value fits. Formats do not count, as a validator need not check them."""
    reader.effort.spend(4)
    if shape is None or shape.conflict:
        return True
    needed: Iterator[Schema] = iter(())
    match shape:
        case String():
            return reader.strings.schema(replace(shape, formats=())) is None
        case Number():
            return shape.integer and numbers.regex(replace(shape, step=None)) is None
        case Array():
            needed = map(shape.at, range(min(shape.length.least, len(shape.prefix) + 1)))
        case Object():
            needed = (reader.property(shape, name) for name in shape.required)
    return depth < _DEEPEST_PROOF and any(_allows_nothing(s, reader, depth + 1) for s in needed)


def _allows_nothing(schema: Schema, reader: Reader, depth: int = 0) -> bool:
    return all(_is_empty(option.shape, reader, depth) for option in reader.options(schema))


def _guard(shape: Shape, rival: Shape, reader: Reader) -> Object | None:
    """What to ask of an object so that it cannot be the rival too."""
    if not (isinstance(shape, Object) and isinstance(rival, Object)):
        return None
    for name in shape.listed:
        own = reader.property(shape, name)
        clashes = _allows_nothing(both(own, reader.property(rival, name)), reader)
        if clashes and _constants_of(own, reader):  # A tag that has a default.
            return Object(required=(name,))
    for name in rival.required:
        if name not in shape.required:
            return Object(parts=(Properties({name: reader.never}),))
    return None
