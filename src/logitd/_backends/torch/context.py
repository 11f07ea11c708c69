"""How many positions a model can take with results that a cache may share."""

from typing import Any

# For families without positions of their own, such as Mamba and BLOOM.
DEFAULT_CONTEXT = 8192
_NAMES = ("max_position_embeddings", "max_seq_len", "context_length", "max_target_positions")


def find_context(model_config: Any) -> tuple[int, str]:
    """Finds the context, and a note if it ends where a rotary embedding changes for every token.

    Some change once a sequence passes a length, so a token's keys would depend on what follows.
    For `dynamic` scaling that length is the model's context anyway.
    """
    config = model_config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in _NAMES)
    length = next((each for each in stated if each and each > 0), DEFAULT_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        switches = settings.get("rope_type") == "longrope" or "long_mscale" in settings
        if switches and (short := settings["original_max_position_embeddings"]) < length:
            return (
                short,
                f" The context is {short:,} tokens, because in longer sequences this model's "
                "rotary embedding changes for the earlier tokens too.",
            )
        if settings.get("rope_type") == "yarn" and settings.get("factor"):
            # Users turn YaRN on without raising max_position_embeddings.
            trained = settings["original_max_position_embeddings"]
            length = max(length, int(trained * settings["factor"]))
    return length, ""
