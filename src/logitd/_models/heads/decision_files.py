"""Reads a decision model's settings, in each of the ways in which they are published."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from logitd._models.config import Config
from logitd._models.gguf.metadata import Metadata
from logitd._models.gguf.text import read_templates
from logitd._models.heads.decision import (
    DECIDERS,
    FALSE_FIRST,
    KINDS,
    DeciderForm,
    DecisionForm,
    GgufForm,
    JudgeForm,
    TemplatedForm,
)
from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings, read_text

SETTINGS, TEMPLATE = "decision.json", "decision_template.jinja"
JUDGE, DECIDER = "judge_config.json", "decision_config.json"
# Whether the labels are codes, and whether true comes first.
_GGUF_TYPES = {"openjev": (False, True), "pplx-decider": (True, False), "nimble": (True, False)}


class _Settings(Config):
    """One file's settings. Its `model` is the file."""

    @classmethod
    def at(cls, path: Path) -> "_Settings":
        return cls(str(path), read_settings(path))

    def by_kind(self, key: str, values: object, is_valid: Any, expected: str) -> dict[str, Any]:
        if not isinstance(values, dict) or not all(map(is_valid, values.values())):
            self.reject(key, expected)
        return values

    def temperatures(self, key: str, values: object) -> dict[str, float]:
        def is_valid(value: object) -> bool:
            return isinstance(value, int | float) and 1e-6 < value < 1e6

        return self.by_kind(key, values, is_valid, "above 0, for each type of question")

    def labels(self, key: str, values: object) -> dict[str, list[str]]:
        def is_valid(value: object) -> bool:
            return isinstance(value, list) and all(isinstance(each, str) for each in value)

        return self.by_kind(key, values, is_valid, "a list of strings, for each type of question")

    def subfolder(self, key: str, default: str | None = None) -> str | None:
        if not (name := self.values.get(key, default)):
            return None
        if not isinstance(name, str) or name[0] == "/" or ".." in PurePosixPath(name).parts:
            self.reject(key, "a folder inside the model's")
        return name

    def reject(self, key: str, expected: str) -> NoReturn:
        raise LoadError(f"In {self.model}, {key} must be {expected}, not {self.get(key)!r}.")


def saved_form(folder: Path, offsets: Mapping[str, int] | None = None) -> DecisionForm | None:
    """The form that transformers saves. A model with a head has one even with no files."""
    has_template = (folder / TEMPLATE).is_file()
    if not (offsets or has_template or (folder / SETTINGS).is_file()):
        return None
    settings = _Settings.at(folder / SETTINGS)
    source = read_text(folder / TEMPLATE) if has_template else settings.get("chat_template")
    if not isinstance(source, str | None):
        settings.reject("chat_template", "a string")
    if has_template and not str(source).strip():
        raise LoadError(f"{folder / TEMPLATE} is empty, so the model's own prompt is unknown.")
    order = settings.get("noul_options") or ["true", "false"]
    if order not in (["true", "false"], list(FALSE_FIRST)):
        settings.reject("noul_options", 'an order of "true" and "false"')
    return (TemplatedForm if source else DecisionForm)(
        labels=settings.labels("labels", settings.get("labels") or {}),
        temperatures=settings.temperatures("temperature", settings.get("temperature") or {}),
        noul_options=order,
        adapter=settings.subfolder("adapter"),
        offsets=offsets,
        escapes_markers=settings.get("sanitize_control_tokens") is False,
        source=source or "",
    )


def jev_offsets(config: Config) -> dict[str, int]:
    offsets = config.get("offsets") or {"noul": 0, "score": 2, "choice": 8}
    if not isinstance(offsets, dict) or any(not _is_index(offsets.get(kind)) for kind in KINDS):
        config.reject("offsets", "a row for each type of question")
    return offsets


def _is_index(value: object) -> bool:
    return type(value) is int and value >= 0


def judge_form(folder: Path, model_type: str) -> tuple[DecisionForm, float]:
    """JEV's form, and its head's soft cap."""
    settings, calibration = (_Settings.at(folder / name) for name in (JUDGE, "calibration.json"))
    slots = settings.section("slots")
    names, ranges = slots.get("verbalizers"), slots.section("ranges").values
    spans = [ranges.get(kind) for kind in KINDS]
    if not isinstance(names, list) or not all(
        isinstance(span, list) and len(span) == 2 and all(map(_is_index, span)) for span in spans
    ):
        settings.reject("slots", "an object with verbalizers, and a range of them for each type")
    form = JudgeForm(
        labels=settings.labels("slots", {kind: names[slice(*ranges[kind])] for kind in KINDS}),
        temperatures=calibration.temperatures("per_kind", calibration.get("per_kind")),
        noul_options=FALSE_FIRST,
        adapter=settings.subfolder("adapter_subfolder", "adapter"),
        offsets={kind: ranges[kind][0] for kind in KINDS},
        source="<bos>" * ("gemma" in model_type),
    )
    return form, settings.number("softcap", 0)


def decider_form(folder: Path) -> DecisionForm:
    settings = _Settings.at(folder / DECIDER)
    family = settings.values.get("prompt", "pplx")
    if settings.get("attention_mode") == "noncausal_full_attention":
        settings.reject("attention_mode", "causal, as logitd runs no other attention")
    if not isinstance(family, str) or family not in DECIDERS:
        settings.reject("prompt", " or ".join(DECIDERS))
    temperatures = dict.fromkeys(KINDS, settings.get("temperature"))
    return DeciderForm(
        labels=settings.labels("codes", dict.fromkeys(KINDS, settings.get("codes"))),
        temperatures=settings.temperatures("temperature", temperatures),
        noul_options=FALSE_FIRST,
        offsets=dict.fromkeys(KINDS, 0),
        family=family,
    )


def gguf_form(metadata: Metadata) -> DecisionForm | None:
    keys = metadata.below(metadata.text("general.architecture")).below("decision")
    names = [name[len(keys.prefix) :] for name in metadata.values if name.startswith(keys.prefix)]
    if not names:
        return None
    if keys.text("type") not in _GGUF_TYPES:
        keys.refuse("type", f"It runs the decision models {', '.join(_GGUF_TYPES)}.")
    temperatures = {}
    for name in names:
        if name.startswith("temperature."):
            temperatures[name.partition(".")[2]] = keys.number(name) or keys.reject(name, "above 0")
        elif name != "type":
            keys.refuse(name)
    if not (source := read_templates(metadata).get("systemone")):
        metadata.reject("tokenizer.chat_template.systemone", "a template")
    has_codes, is_true_first = _GGUF_TYPES[keys.text("type")]
    return GgufForm(
        temperatures=temperatures,
        noul_options=FALSE_FIRST[::-1] if is_true_first else FALSE_FIRST,
        source=source,
        has_codes=has_codes,
    )
