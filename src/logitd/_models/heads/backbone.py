"""The config by which a checkpoint with another head, or with none, runs as a language model."""

from collections.abc import Mapping
from typing import Any

from logitd._models.loading.checkpoint import Checkpoint

LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")
CLASSIFIER = "ForSequenceClassification"
# transformers saves a decision head's weight with no stem, and its bias with one.
HEAD_TENSORS = frozenset(
    {"weight", "proj.weight", "proj.bias", "score.weight", "score.bias", "lm_head.weight"}
)
_DECLARATIONS = ("modules.json", "judge_config.json", "decision_config.json")


def is_classifier(config: Mapping[str, Any]) -> bool:
    return any(str(name).endswith(CLASSIFIER) for name in config.get("architectures") or ())


def backbone_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """None if it predicts tokens. Otherwise the embedding stands in for a head that never runs."""
    config = checkpoint.config
    if config.get("model_type") == "jev" and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    elif not is_classifier(config):
        names = config.get("architectures") or ()
        is_bare = bool(names) and all(str(name).endswith("Model") for name in names)
        is_bare &= not any(str(name).endswith(LANGUAGE_MODELS) for name in names)
        if not (is_bare and any((checkpoint.folder / name).is_file() for name in _DECLARATIONS)):
            return None
    return config | {"architectures": None, "tie_word_embeddings": True}
