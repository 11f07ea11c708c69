"""A LoRA adapter as PEFT saves it, in a folder or on the hub."""

import json
import math
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from logitd._models.loading.checkpoint import content_digest, find_folder
from logitd._models.loading.hub import download
from logitd._models.source import UNUSED, WRAPPERS
from logitd._models.tensors import Tensor, read_safetensors
from logitd._protocol.errors import LoadError
from logitd._text.chat.template import read_sources
from logitd._text.files import read_settings
from logitd._text.tokenizer.loading import has_tokenizer

CONFIG_NAME = "adapter_config.json"
MERGE_IT = "Merge it with PEFT (merge_and_unload, then save_pretrained), and give that as --model."
_WEIGHTS_NAME = "adapter_model.safetensors"
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(base_layer|modules_to_save|original_module)\.")
_FOR_GRADIENTS = ".lora_velora_embed"
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embed_out|embeddings|wte|lm_head)\.weight")

_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_OBEYED = {
    *_SCALING,
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "modules_to_save", "ensure_weight_tying"),
}
# These describe the file or its training, and leave inference as it is.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "merge_weights"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("qalora_group_size", "megatron_config", "velora_config", "lora_dtype"),
    *("model_type", "architectures", "dtype", "torch_dtype"),
}
# So do the notes that trainers add, such as Unsloth and ms-swift. PEFT reads none of them.
_NOTE = re.compile(r"(_|unsloth_|lorap_|loraplus_|training_).*|.*_version")
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # The others, such as PiSSA and LoftQ, also change the base's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_METHODS = {"use_dora": "DoRA", "alora_invocation_tokens": "activated LoRA"}


def is_embedding(name: str) -> bool:
    """Whether a tensor, named without its wrappers, is a model's embedding or head."""
    return bool(_EMBEDDING.fullmatch(name))


def layer_of(module: str) -> int:
    """The number of the layer that a module is in, or -1."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", module)) else -1


class Adapter:
    """A PEFT adapter's config and tensors. Modules keep the wrappers in their names."""

    def __init__(self, name: str, folder: Path, commit: str | None) -> None:
        self.name, self.folder, self.commit = name, folder, commit
        self.config = config = read_settings(folder / CONFIG_NAME)
        for key, allowed in _ALLOWED.items():
            if config.get(key) not in allowed:
                self._refuse_setting(key)
        # An option that a later PEFT adds is off by default, and so is refused only if it is on.
        for key in sorted(config.keys() - _OBEYED - _WITHOUT_EFFECT - _ALLOWED.keys()):
            if config[key] and not _NOTE.fullmatch(key):
                self._refuse_setting(key)

    @classmethod
    def resolve(cls, path: str | os.PathLike[str]) -> Self:
        name = os.fspath(path)
        if Path(name).expanduser().is_file():
            raise LoadError(f"{name} is a file. Give the folder that holds {CONFIG_NAME}.")
        folder, commit = find_folder(name, None)
        if not (folder / CONFIG_NAME).is_file():
            raise LoadError(f"{name} has no {CONFIG_NAME}, so it is not a PEFT adapter.")
        return cls(name, folder, commit)

    @property
    def base_name(self) -> str:
        """The name of its base, or empty if it does not say."""
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def has_text(self) -> bool:
        return has_tokenizer(self.folder) or bool(read_sources(self.folder))

    @cached_property
    def weight_file(self) -> Path:
        path = self.folder / _WEIGHTS_NAME
        if self.commit and not path.exists():
            download(self.name, self.commit, [_WEIGHTS_NAME])
        if not path.is_file():
            raise LoadError(
                f"The adapter {self.name} has no {_WEIGHTS_NAME}. If it has adapter_model.bin, "
                "which is a pickle, load it with PEFT and save it again."
            )
        return path

    @property
    def embeddings(self) -> list[tuple[str, Tensor]]:
        """The whole embeddings and heads that were saved with it, by their names in the base."""
        return [(name, tensor) for name, tensor in self._tensors if is_embedding(name)]

    @property
    def updates(self) -> list[Tensor]:
        """Its other tensors, less those that text never meets, such as a vision tower's."""
        return [
            tensor
            for name, tensor in self._tensors
            if not (is_embedding(name) or UNUSED.search(name) or name.endswith(_FOR_GRADIENTS))
        ]

    @cached_property
    def _tensors(self) -> list[tuple[str, Tensor]]:
        if not (tensors := list(read_safetensors(self.weight_file))):
            raise LoadError(f"The adapter {self.name} has no tensors.")
        # Saved modules are judged by their tensors, so those must be there.
        if self.config.get("modules_to_save") and all(".lora_" in t.name for t in tensors):
            self._refuse_setting("modules_to_save")
        return [(WRAPPERS.sub("", _PEFT_WRAPPERS.sub("", t.name)), t) for t in tensors]

    @cached_property
    def digest(self) -> str:
        """A hash of what decides its results, including the order of its patterns."""
        scaling = {key: json.dumps(self.config.get(key)) for key in _SCALING}
        return content_digest(scaling, [self.weight_file])

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._setting_for(module, "r", "rank_pattern")
        alpha = self._setting_for(module, "lora_alpha", "alpha_pattern")
        if type(rank) is not int or not 0 < rank < 2**31:
            self._reject(f"the rank of {module} must be a positive integer, not {rank!r}")
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e38:
            self._reject(f"the lora_alpha of {module} must be a number, not {alpha!r}")
        return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def check_targets(self, module: str) -> None:
        """Refuses a module that the config leaves out, whose tensors PEFT would drop."""
        if module == "lm_head" and self.config.get("ensure_weight_tying"):
            return  # PEFT gave it the embedding's matrices, and saved them under both names.
        if key := self._left_out_by(module):
            self._reject(f"{key} leaves out {module}, for which it has tensors")

    def targets(self, module: str) -> bool:
        """Whether the config says that this module is adapted."""
        return bool(self.config.get("target_modules")) and not self._left_out_by(module)

    def refuse(self, what: str) -> NoReturn:
        raise LoadError(f"The adapter {self.name} {what}. {MERGE_IT}")

    def refuse_base(self, difference: str) -> NoReturn:
        raise LoadError(f"The adapter {self.name} was made for another model: {difference}.")

    def _left_out_by(self, module: str) -> str | None:
        targets, layers = self.config.get("target_modules"), self.config.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        if targets not in (None, "all-linear") and not self._lists("target_modules", module):
            return "target_modules"
        if self._lists("exclude_modules", module):
            return "exclude_modules"
        if layers and isinstance(layers, list) and layer_of(module) not in layers:
            return "layers_to_transform"
        return None

    def _lists(self, key: str, module: str) -> bool:
        listed = self.config.get(key) or []
        if isinstance(listed, str):
            return self._matches(listed, module)
        if not isinstance(listed, list):
            self._reject(f"{key} must be a list or a regular expression")
        return any(f".{module}".endswith(f".{name}") for name in listed)

    def _setting_for(self, module: str, key: str, patterns_key: str) -> Any:
        if not isinstance(patterns := self.config.get(patterns_key) or {}, dict):
            self._reject(f"{patterns_key} must be an object")
        found = (v for pattern, v in patterns.items() if self._matches(pattern, module, r"(.*\.)?"))
        return next(found, self.config.get(key, 8))

    def _matches(self, pattern: str, module: str, lead: str = "") -> bool:
        try:
            return bool(re.fullmatch(f"{lead}({pattern})" if lead else pattern, module))
        except re.error as error:
            self._reject(f"{pattern!r} is not a regular expression ({error})")

    def _refuse_setting(self, key: str) -> NoReturn:
        method = f" ({_METHODS[key]})" if key in _METHODS else ""
        self.refuse(f"has {key}={self.config.get(key)!r}{method}, which logitd does not implement")

    def _reject(self, problem: str) -> NoReturn:
        raise LoadError(f"In the {CONFIG_NAME} of {self.name}, {problem}.")
