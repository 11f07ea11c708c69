"""A schema as it arrives: its text, its draft, and where its references lead."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from logitd._grammar.errors import GrammarError

if TYPE_CHECKING:
    from referencing import Specification

_DRAFTS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_LATEST_DRAFT = 2020
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not plain JSON ({error}).") from None


def loads(text: str) -> Any:
    def not_json(word: str) -> None:
        raise ValueError(f"{word} is not a number")

    try:
        return json.loads(text, parse_constant=not_json)
    except ValueError as error:
        raise GrammarError(f"it is a string that does not hold JSON ({error}).") from None


def for_arguments(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A function takes an object, and no argument that it does not list unless it says so."""
    schema = dict(parameters or {"properties": {}})
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise GrammarError('`parameters` must have the type "object".')
    schema["type"] = "object"
    schema.pop("nullable", None)
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and _ADDS_PROPERTIES.isdisjoint(schema)
    ):
        schema.setdefault("additionalProperties", False)
    return schema


@dataclass(frozen=True, slots=True)
class Scope:
    """What a subschema inherits from those around it."""

    draft: int
    specification: "Specification[Any]"
    resolver: Any

    @classmethod
    def of(cls, root: Any) -> Self:
        from jsonschema_specifications import REGISTRY
        from referencing.jsonschema import DRAFT202012, specification_with

        # A `$schema` that we do not know is read as the latest draft, and is never fetched.
        dialect = str(root.get("$schema")) if isinstance(root, dict) else ""
        specification = specification_with(dialect, default=DRAFT202012)
        draft = next((n for name, n in _DRAFTS.items() if name in specification.name), None)
        specification = _forgiving(specification)
        resource = specification.create_resource(root)
        base = resource.id() or ""
        resolver = REGISTRY.with_resource(base, resource).resolver(base)
        return cls(draft or _LATEST_DRAFT, specification, resolver)

    def inside(self, contents: Any) -> "Scope":
        if not self.specification.id_of(contents):
            return self
        try:
            resolver = self.resolver.in_subresource(self.specification.create_resource(contents))
        except ValueError:  # Its id is no URI.
            return self
        return Scope(self.draft, self.specification, resolver)

    def follow(self, reference: str) -> "tuple[Any, Scope] | None":
        """None if the reference leads nowhere in this schema or in the standard's own."""
        from referencing.exceptions import Unresolvable

        try:
            found = self.resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # It trusts the schema.
            return None
        return found.contents, Scope(self.draft, self.specification, found.resolver)


def _forgiving(strict: "Specification[Any]") -> "Specification[Any]":
    """Real schemas mix drafts, and have a list or a name where the library expects otherwise."""
    from referencing import Specification

    def is_sound(contents: Any) -> bool:
        return isinstance(contents, dict) and all(
            isinstance(contents.get(name, ""), str) for name in ("$id", "id")
        )

    return Specification(  # type: ignore[call-arg]
        name=strict.name,
        id_of=lambda each: strict.id_of(each) if is_sound(each) else None,
        subresources_of=lambda each: strict.subresources_of(each) if is_sound(each) else (),
        anchors_in=lambda _, each: strict.anchors_in(each) if is_sound(each) else (),
        maybe_in_subresource=strict.maybe_in_subresource,
    )
