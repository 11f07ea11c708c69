"""Reads the modules that sentence-transformers saves around a model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, NoReturn

from logitd._models.config import Config
from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings, read_text

MODULES = "modules.json"

# Our name for each way of pooling, by its name there and by its key in older files.
_POOLINGS = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {"Identity": 0, "Tanh": 1}


class Framing(NamedTuple):
    """How a text, or a pair of them, becomes the model's input."""

    messages: str | None = None
    """If it goes through the chat template: `flat`, or `structured` for lists of parts."""
    variables: Mapping[str, Any] = {}
    prompts: Mapping[str, str] = {}
    default_prompt: str = ""
    most_tokens: int | None = None


class DenseFile(NamedTuple):
    name: str
    cap: float
    """1 for tanh, and 0 for no activation."""


class EmbeddingForm(NamedTuple):
    pools: Sequence[Any]
    includes_prompt: bool
    steps: Sequence[DenseFile | None]
    """What follows the pooling. None normalises."""


class SentenceModules:
    """Making one refuses a module that we do not apply."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder
        self.framing = self._framing()
        self.embedding: EmbeddingForm | None = None
        self.answers: tuple[int, ...] | None = None
        """The token that a reranker answers yes with, and then the one for no, if it has one."""
        match list(self._listed()):
            case [("Transformer", "")]:
                pass
            case [("Transformer", ""), ("LogitScore", path)]:
                settings = self._settings(path)
                given = [settings.get(f"{name}_token_id") for name in ("true", "false")]
                if type(given[0]) is not int or type(given[1] or 0) is not int:
                    settings.reject("true_token_id", "a token's id, as must false_token_id")
                self.answers = tuple(token for token in given if token is not None)
            case [("Transformer", ""), ("Pooling", path), *rest]:
                self.embedding = self._embedding(self._settings(path), rest)
            case listed:
                self._refuse(" and ".join(kind for kind, _ in listed) or "no modules")

    def _listed(self) -> Iterator[tuple[str, str]]:
        path = self._folder / MODULES
        try:
            for module in json.loads(read_text(path)):
                package, _, kind = module["type"].rpartition(".")
                if module["path"][:1] == "/" or ".." in PurePosixPath(module["path"]).parts:
                    raise ValueError(f"{module['path']} is outside the model's folder")
                is_theirs = package.startswith("sentence_transformers.")
                if kind != "Dropout":
                    yield kind if is_theirs else module["type"], module["path"]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise LoadError(f"{path} is not a list of modules: {error}.") from None

    def _settings(self, path: str, name: str = "config.json") -> Config:
        return Config(
            f"{self._model}/{path}".rstrip("/"), read_settings(self._folder / path / name)
        )

    def _framing(self) -> Framing:
        own = self._settings("", "sentence_bert_config.json")
        shared = self._settings("", "config_sentence_transformers.json")
        processing = own.section("processing_kwargs")
        unapplied = [key for key in ("do_lower_case", "query_expansion") if own.get(key)]
        unapplied += sorted(processing.section("text").values.keys() - {"max_length", "padding"})
        if unapplied:
            self._refuse(f"the setting {unapplied[0]}")
        prompts = shared.section("prompts").values
        if not all(isinstance(prompt, str) for prompt in prompts.values()):
            shared.reject("prompts", "strings by name")
        message = own.section("modality_config").get("message")
        return Framing(
            None if message is None else Config("", message).get("format") or "flat",
            processing.section("chat_template").values,
            prompts,
            prompts.get(str(shared.get("default_prompt_name")), ""),
            own.count("max_seq_length") if own.get("max_seq_length") else None,
        )

    def _embedding(self, pooling: Config, rest: Sequence[tuple[str, str]]) -> EmbeddingForm:
        ours = {theirs: name for name, (theirs, _) in _POOLINGS.items()}
        older = [theirs for theirs, key in _POOLINGS.values() if pooling.get(key)]
        modes = pooling.get("pooling_mode") or older or pooling.reject("pooling_mode", "given")
        modes = modes if isinstance(modes, list) else [modes]
        if unknown := [mode for mode in modes if str(mode) not in ours]:
            self._refuse(f"the pooling {unknown[0]!r}")
        steps = [self._step(*module) for module in rest]
        includes_prompt = pooling.get("include_prompt") is not False
        return EmbeddingForm([ours[mode] for mode in modes], includes_prompt, steps)

    def _step(self, kind: str, path: str) -> DenseFile | None:
        settings = self._settings(path)
        names = {settings.get(f"module_{side}_name") for side in ("input", "output")}
        if kind not in ("Normalize", "Dense") or not names <= {None, "sentence_embedding"}:
            self._refuse(f"the module {kind}")
        if kind == "Normalize":
            return None
        activation = str(settings.get("activation_function") or "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS or settings.get("use_residual"):
            self._refuse(
                f"a Dense with {'a residual' * (activation in _ACTIVATIONS) or activation}"
            )
        return DenseFile(f"{path}/model.safetensors", _ACTIVATIONS[activation])

    def _refuse(self, what: str) -> NoReturn:
        raise LoadError(
            f"The {MODULES} of {self._model} calls for {what}, which logitd does not apply."
        )
