"""What the user asks of `classify`, checked as far as that needs no rows and no model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from logitd._models.heads.find import Classes
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown

FIELD = "text"
"""What a prompt calls the field, whichever column that is."""
BRACES = re.compile(r"\{([^{}]+)\}")
DEFAULT_CONFIDENCE = 0.9

_NAME = re.compile(r"\w[\w .-]*")
_MOST_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Asking:
    labels: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    """In the place of labels: the columns with each row's own options."""
    question: str | None = None
    prompt: str | None = None
    orderings: int | None = None
    model: str | None = None
    join: str | None = None
    parse_special: bool = False
    gold: str | None = None
    gold_values: tuple[str, ...] = ()
    max_error: float | None = None
    confidence: float | None = None
    classes: Classes | None = None
    """Those of the model's classification head, which is then asked."""

    def __post_init__(self) -> None:
        if self.classes:
            self._take_labels(self.classes)
        if self.labels and self.choices:
            raise RequestError("`choices` takes the place of `labels`. Give one.", "choices")
        if not (self.choices or self.classes):
            object.__setattr__(self, "labels", _distinct(self.labels, "labels"))
        if self.gold_values:
            object.__setattr__(self, "gold_values", _distinct(self.gold_values, "gold_values"))
            if self.labels and len(self.gold_values) != len(self.labels):
                raise RequestError(
                    f"`gold_values` should have one value for each of the {len(self.labels)} "
                    f"labels, and has {len(self.gold_values)}.",
                    "gold_values",
                )
        self._check_wording()
        for name in "max_error", "confidence":
            share = getattr(self, name)
            if share is not None and not (isinstance(share, float) and 0 < share < 1):
                message = f"`{name}` is a share, above 0 and below 1, not {shown(share)}."
                raise RequestError(message, name)
        if self.confidence is not None and self.max_error is None:
            raise RequestError(
                "`confidence` is that of `max_error`, so give that too.", "confidence"
            )

    def _take_labels(self, classes: Classes) -> None:
        for name in "choices", "question", "prompt", "orderings", "join":
            if getattr(self, name) not in (None, ()):
                message = f"This model has a classification head, which takes no `{name}`."
                raise RequestError(message, name)
        if self.labels not in ((), classes.labels):
            own = ", ".join(map(shown, classes.labels[:_MOST_SHOWN]))
            raise RequestError(f"This model has labels of its own: {own}. Give none.", "labels")
        object.__setattr__(self, "labels", classes.labels)
        if self.gold is not None:
            self.check_exclusive("gold")

    def check_exclusive(self, param: str) -> None:
        if self.classes and self.classes.squash != "softmax":
            message = f"`{param}` needs one right label, and this model scores each on its own."
            raise RequestError(message, param)

    def _check_wording(self) -> None:
        if (self.question is None) == (self.prompt is None) and not self.classes:
            raise RequestError(
                "Give either `question`, for a chat model, or `prompt`, for a base model.",
                "question",
            )
        for name in "question", "prompt", "join":
            value = getattr(self, name)
            is_blank = name == "question" and isinstance(value, str) and not value.strip()
            if is_blank or not isinstance(value, str | None):
                raise RequestError(f"`{name}` should be text, not {shown(value)}.", name)
        if self.question is not None and self.join is not None:
            raise RequestError("`join` goes between `prompt` and a label.", "join")
        if self.prompt is not None and self.orderings is not None:
            raise RequestError(
                "`orderings` needs `question`: a prompt lists no labels.", "orderings"
            )
        if self.prompt is not None and not (self.choices or self.names):
            raise self.fills_nothing()

    @property
    def wording(self) -> str:
        return self.question or self.prompt or ""

    @property
    def names(self) -> list[str]:
        """What stands in the wording's braces, and could be a column's name."""
        return [name for name in BRACES.findall(self.wording) if _NAME.fullmatch(name.strip())]

    @property
    def fields(self) -> list[str | None]:
        """The columns by which to find a table's header, in turn. None is the default field."""
        if FIELD in self.names or self.classes:
            return [None]
        return [None, *self.names] if self.prompt is None else [*self.names, *self.choices[:1]]

    @staticmethod
    def fills_nothing() -> RequestError:
        message = f"`prompt` needs {{{FIELD}}} where each text goes, or a column's name in braces."
        return RequestError(message, "prompt")


def _distinct(given: Sequence[str], name: str) -> tuple[str, ...]:
    items = tuple(item.strip() for item in given)
    if not 2 <= len(items) <= MAX_OPTIONS:
        advice = " Or give each row its own `choices`." * (name == "labels" and not items)
        message = f"`{name}` should have 2 to {MAX_OPTIONS} items, and has {len(items):,}."
        raise RequestError(message + advice, name)
    for number, item in enumerate(items):
        if not item:
            raise RequestError(f"`{name}` has an empty one.", name)
        if item in items[:number]:
            raise RequestError(f"`{name}` has {shown(item)} twice.", name)
    return items
